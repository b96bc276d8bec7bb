"""Describes the built-in losses as plain data, so that something other than torch can compute them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ActorCriticLoss:
    """Holds the settings of `ActorCritic.update` or, with a `clip`, of `PPO.update`."""

    gamma: float
    lam: float
    vtrace: bool
    rho_max: float
    c_max: float
    normalise_advantages: bool
    advantage_floor: float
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
