"""What all algorithms share, and what all actor-critics share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from actorlearner import returns
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.config.schema import AlgorithmConfig
from actorlearner.policy.policy import Policy, Unrolled
from actorlearner.rollout import Rollout

# Tensors stay on their device until a report reads them.
Metrics = dict[str, Tensor | float]


class Algorithm(ABC):
    defaults: ClassVar[str] = "impala"  # whose default options it takes
    replays: ClassVar[bool] = False  # whether it learns action values from replay

    def __init__(self, policy: Policy, optimiser: Optimiser, config: AlgorithmConfig) -> None:
        self.policy, self.optimiser, self.config = policy, optimiser, config
        self.generator = torch.Generator()  # seeded and saved by the learner

    @abstractmethod
    def update(self, batch: Any, progress: float) -> Metrics:
        """Learns from what its feed gives. `progress` goes from 0 to 1 over the run's steps."""

    def after_report(self) -> None:  # noqa: B027
        """The learner calls this each time that it has gathered a report."""

    def state_dict(self) -> dict[str, Any]:
        """What it holds beside the policy and the optimiser: tensors and plain data."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes back what `state_dict` gave."""


class ActorCritic(Algorithm):
    """One gradient step for each batch. A subclass says what the policy's loss is."""

    _diagnosed, _skipped = -math.inf, 0

    @abstractmethod
    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        """The loss of each step."""

    def update(self, batch: Rollout, progress: float) -> Metrics:
        now = self.policy.unroll(batch)
        targets, advantages = self.estimate(batch, now, weighted=True)
        shares = self.shares(batch.counted)
        advantages = self.standardised(advantages, targets, shares)
        policy_loss = self.policy_loss(now.log_prob, batch.log_prob, advantages, progress)
        metrics = self.descend(policy_loss, (now.values - targets).square(), now.entropy, shares, progress)
        return metrics | self.diagnose(now, batch, targets, shares)

    def estimate(self, batch: Rollout, now: Unrolled, weighted: bool) -> returns.Returns:
        """`weighted` says whether V-trace's advantages carry their importance weight."""
        config, cut = self.config, batch.truncated.clone()
        cut[:-1] |= ~batch.valid[1:]
        steps = {
            "rewards": batch.reward,
            "values": now.values.detach(),
            "next_values": self.policy.next_values(batch, now),
        }
        shared: dict[str, Any] = {
            **steps,
            "terminated": batch.terminated,
            "truncated": cut,
            "gamma": config.gamma,
            "lam": config.lam,
        }
        if config.advantages == "gae":
            return returns.gae(**shared)
        limits: dict[str, Any] = {
            "rho_max": config.rho_max,
            "c_max": config.c_max,
            "pg_rho_max": config.rho_max if weighted else None,
        }
        return returns.vtrace(log_rhos=now.log_prob.detach() - batch.log_prob, **shared, **limits)

    def shares(self, counted: Tensor) -> Tensor:
        """Each step's weight in a mean over the steps of all ranks."""
        weights = counted.float()
        return weights / self.optimiser.total(weights.sum()).clamp(min=1)

    def standardised(self, advantages: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        """Once a task is solved its advantages are noise, which without a floor would be scaled up and learned."""
        if not self.config.normalise_advantages:
            return advantages
        total = self.optimiser.total
        centred = advantages - total((advantages * shares).sum())
        squares = torch.stack([centred.square(), targets.square(), shares]).flatten(1)
        variance, size, inverse_count = total(squares @ shares.flatten())
        variance = variance / (1 - inverse_count).clamp(min=0.5)
        return centred / (torch.maximum(variance, self.config.advantage_floor**2 * size).sqrt() + 1e-8)

    def descend(
        self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor, shares: Tensor, progress: float
    ) -> Metrics:
        """One gradient step on the three terms, each given for every step."""
        config = self.config
        entropy_coef = annealed(config.entropy_coef, config.entropy_floor, progress)
        terms = torch.stack([policy_loss, value_loss, entropy]).flatten(1).mul(shares.flatten()).sum(1).unbind()
        loss = terms[0].add(terms[1], alpha=config.value_coef).sub(terms[2], alpha=entropy_coef)
        norm = self.optimiser.step(loss)
        names = "loss/total", "loss/policy", "loss/value", "loss/entropy"
        losses = {name: term.detach() for name, term in zip(names, (loss, *terms), strict=True)}
        return {**losses, "learner/gradient_norm": norm, "schedule/entropy_coef": entropy_coef}

    def after_report(self) -> None:
        self._diagnosed = -math.inf  # so that every report has these figures

    @torch.no_grad()
    def diagnose(self, now: Unrolled, batch: Rollout, targets: Tensor, shares: Tensor) -> Metrics:
        """Nothing, if it has just been done: a small network's updates are so short that this would slow them."""
        if time.monotonic() - self._diagnosed < 0.05 and self._skipped < 16:
            self._skipped += 1
            return {}
        self._diagnosed, self._skipped = time.monotonic(), 0
        both = torch.stack([targets - now.values, targets]).flatten(1)
        weights = shares.flatten() / shares.sum().clamp(min=1e-12)
        unexplained, spread = ((both - (both * weights).sum(1, keepdim=True)).square() * weights).sum(1)
        kl = (approximate_kl(now.log_prob - batch.log_prob).flatten() * weights).sum()
        return {"learner/explained_variance": 1 - unexplained / spread, "learner/behaviour_kl": kl}


def annealed(start: float, floor: float | None, progress: float) -> float:
    return start if floor is None else start + (floor - start) * progress


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate for each step that is never negative: r - 1 - log r."""
    return log_ratio.exp() - 1 - log_ratio
