"""Decides when a native update applies, and describes the policy and the optimiser to the kernels."""

import logging
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.fast import structs
from actorlearner.fast.native.binding import Kernels
from actorlearner.fast.native_optimiser import NativeOptimiser, RankSums, optimiser_obstacle
from actorlearner.feeds.replay import Samples, Transitions
from actorlearner.policy.policy import Policy

log = logging.getLogger(__name__)
_TOO_WIDE = 10**6
_MOST_VALUES = 2**20  # of observations that are sampled at once


def layers_obstacle(policy: Policy) -> str | None:
    """Returns why an MLP is better trained in torch, if it is."""
    if policy.precision != torch.float32:
        return "the precision is not fp32"
    if max(parameter.numel() for parameter in policy.network.parameters()) >= _TOO_WIDE:
        return "a layer has a million weights, and torch's BLAS is as fast there"
    return None


class NativeUpdate(ABC):
    """Stands in for one method of an algorithm, and takes all of its gradient steps in the kernels."""

    replaces: ClassVar[str] = "update"

    def __init__(self, kernels: Kernels, algorithm: Any, threads: int) -> None:
        self.kernels = kernels
        self.algorithm = algorithm
        self.threads = threads
        self.inputs = structs.NativeInputs(algorithm.policy)
        self.sums = RankSums(algorithm.optimiser.group)
        self._plain = getattr(algorithm, self.replaces)
        self._watch = structs.Watch(*self.modules())
        self._obstacle: str | None = None

    @classmethod
    def obstacle(cls, algorithm: Algorithm) -> str | None:
        """Returns why the kernels cannot take the algorithm's updates, if they cannot."""
        policy, optimiser = algorithm.policy, algorithm.optimiser
        if found := structs.network_obstacle(policy) or layers_obstacle(policy):
            return found
        trained = [*policy.network.parameters(), *policy.head.parameters()]
        if set(trained) != set(optimiser.parameters) or not all(p.requires_grad for p in trained):
            return "a parameter is frozen"
        return optimiser_obstacle(optimiser)

    def modules(self) -> list[nn.Module]:
        """Returns the modules whose tensors the kernels use."""
        return [self.algorithm.policy]

    def describe(self) -> None:
        """Makes the structs that hold until a tensor moves."""
        policy = self.algorithm.policy
        self.optimiser = NativeOptimiser(self.algorithm.optimiser)
        self.network = structs.network_struct(policy.network, self.inputs, self.optimiser.offsets)
        self.head = structs.head_struct(policy.head, offsets=self.optimiser.offsets)

    @abstractmethod
    def run(self, batch: Any, loss: Any) -> Metrics:
        """Does what the plain method does, for the `loss` that the algorithm declares."""

    def __call__(self, batch: Any, progress: float) -> Metrics:
        if self._watch.changed():
            self._obstacle = self.obstacle(self.algorithm)
            if self._obstacle:
                log.info(f"updates go on in torch, since {self._obstacle}")
            else:
                self.describe()
        if self._obstacle:
            return self._plain(batch, progress)
        self.inputs.refresh()
        with self.sums.raising():
            return self.run(batch, self.algorithm.declared_loss(progress))

    def count(self, norms: np.ndarray, optimiser: Optimiser | None = None) -> None:
        """Tells an optimiser of the steps that the kernels have taken. It raises if the run has diverged."""
        optimiser = optimiser or self.algorithm.optimiser
        optimiser.updates += len(norms)
        optimiser.count_steps(norms.tolist())


class NativeReplayUpdate(NativeUpdate):
    """Takes the gradient steps of an algorithm that samples from replay, many in one call."""

    replaces = "take_steps"

    def run(self, batch: Samples, loss: Any) -> Metrics:
        metrics: Metrics = {}
        for joined in batch.joined(max(1, _MOST_VALUES // (batch.size * self.inputs.columns))):
            metrics |= self.learn(joined, batch.size, loss)
        return metrics

    @abstractmethod
    def learn(self, joined: Transitions, size: int, loss: Any) -> Metrics:
        """Takes a gradient step on each `size` of the transitions, in order."""

    def transition_fields(self, joined: Transitions, size: int) -> dict[str, Any]:
        """Returns the fields that each such kernel has. The kernel writes its errors to where `joined` keeps them."""
        steps, rows = joined.rewards.shape
        joined.errors.append(errors := torch.empty(rows, dtype=torch.float32))
        return {
            "threads": self.threads,
            "ranks": self.algorithm.optimiser.group.size,
            "batches": rows // size,
            "size": size,
            "steps": steps,
            "obs": self.inputs.rows(joined.obs, (rows,)),
            "next_obs": self.inputs.rows(joined.next_obs, (rows,)),
            **{name: getattr(joined, name).numpy() for name in ("actions", "rewards", "last", "terminated", "weights")},
            "errors": errors.numpy(),
        }
