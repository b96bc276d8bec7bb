"""Describes the built-in losses as plain data, so that something other than torch can compute them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ActorCriticLoss:
    """Holds the settings of `ActorCritic.update` or, with a `clip`, of `PPO.update`."""

    gamma: float
    lam: float
    vtrace: bool
    rho_max: float
    c_max: float
    normalise_advantages: bool
    advantage_memory: int
    advantage_floor: float
    # The gradient steps so far and the running variance of their advantages, as float64. The update changes it.
    variance: np.ndarray
    value_coef: float
    entropy_coef: float
    clip: float | None = None
    value_clip: float | None = None
    kl_limit: float | None = None
    epochs: int = 1
    shifts_images: bool = False


@dataclass(frozen=True)
class QLoss:
    """Holds the settings of `DQN.take_steps`."""

    gamma: float
    double_q: bool
    duelling: bool
    target_period: int
    huber_delta: float | None


@dataclass(frozen=True)
class SoftActorCriticLoss:
    """Holds the settings of `SAC.take_steps`."""

    gamma: float
    pessimism: float
    tau: float
    policy_delay: int
    wanted_entropy: float  # of a whole action
    value_coef: float  # of the loss of the policy's own value output
