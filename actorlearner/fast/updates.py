"""Defines what all native updates share: when they apply, and how they describe the policy and the optimiser."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.dqn import DQN
from actorlearner.algorithms.feeds.samples import Samples, Transitions
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.sac import SAC
from actorlearner.data.rollout import discounts
from actorlearner.fast import structs
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.fast.native_network import TOO_WIDE, is_wide, network_struct
from actorlearner.fast.native_optimiser import OptimiserStructs, RankSums, loaded_kernels, optimiser_obstacle
from actorlearner.policy.policy import Policy

log = logging.getLogger(__name__)
NO_REPLAYED_CORE = "the kernels replay no sequences for a recurrent core"
_MOST_VALUES = 2**20  # of observations that are sampled at once


def weights_obstacle(trained: Mapping[Optimiser, list[Tensor]]) -> str | None:
    """Returns why the kernels cannot train just these parameters with each optimiser, if they cannot."""
    for optimiser, parameters in trained.items():
        if set(parameters) != set(optimiser.parameters) or not all(p.requires_grad for p in parameters):
            return "a parameter is frozen, or is none of the built-in networks'"
        if any(
            p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters
        ):  # torch has no public way to ask
            return "a parameter has hooks"
    return next(filter(None, map(optimiser_obstacle, trained)), None)


class NativeUpdate(ABC):
    """Does what the `update` of one built-in algorithm does, with the kernels. The trainer calls it instead."""

    mirrors: ClassVar[type[Algorithm]]  # the algorithm whose update it copies
    # What a subclass of that may define and keep this update, since it runs in Python on either path.
    python_methods: ClassVar[set[str]] = {
        *("__init__", "rewards", "state_dict", "load_state_dict"),
        *("after_warm_start", "after_update", "acting_parameters", "speed_advice"),
    }
    trial_options: ClassVar[Mapping[str, Any]] = {}  # that a trial needs, to show all that a run may come to do

    def __init__(self, algorithm: Any, threads: int) -> None:
        self.kernels = loaded_kernels()
        self.algorithm = algorithm
        self.threads = threads
        self.sums = RankSums(algorithm.optimiser.group)

    @classmethod
    @abstractmethod
    def obstacle(cls, algorithm: Any) -> str | None:
        """Returns why the kernels cannot take the algorithm's updates, if they cannot."""

    @classmethod
    def trial_class(cls, algorithm: Algorithm) -> type[Algorithm]:
        """Returns the class whose Python update this one is tried beside."""
        return cls.mirrors

    @staticmethod
    def trial_policy(policy: Policy) -> Policy:
        """Returns the policy on whose copies this update is tried beside the Python one."""
        return policy

    @abstractmethod
    def __call__(self, batch: Any, progress: float) -> Metrics: ...


class WholeUpdate(NativeUpdate):
    """Runs the network in the kernels too, for as long as nothing is done to it that they would miss."""

    def __init__(self, algorithm: Algorithm, threads: int) -> None:
        super().__init__(algorithm, threads)
        self._watch = structs.Watch(*self.modules())
        self._obstacle: str | None = None

    @classmethod
    def obstacle(cls, algorithm: Any) -> str | None:
        policy = algorithm.policy
        trained = {algorithm.optimiser: [*policy.network.parameters(), *policy.head.parameters()]}
        if obstacle := structs.network_obstacle(policy):
            return obstacle
        return TOO_WIDE if is_wide(network_struct(policy.network, NativeInputs(policy))) else weights_obstacle(trained)

    def modules(self) -> list[nn.Module]:
        """Returns the modules whose tensors the kernels use."""
        return [self.algorithm.policy]

    def describe(self) -> None:
        """Makes the structs that hold until a tensor moves."""
        policy = self.algorithm.policy
        self.optimiser = OptimiserStructs(self.algorithm.optimiser)
        self.network = network_struct(policy.network, self.inputs, self.optimiser.offsets)
        self.head = structs.head_struct(policy.head, offsets=self.optimiser.offsets)

    @abstractmethod
    def run(self, batch: Any, progress: float) -> Metrics:
        """Takes all of the update's gradient steps."""

    def __call__(self, batch: object, progress: float) -> Metrics:
        if self._watch.changed():
            self._obstacle = self.obstacle(self.algorithm)
            if self._obstacle:
                log.info(f"updates go on in torch, since {self._obstacle}")
            else:
                self.inputs = NativeInputs(self.algorithm.policy)
                self.describe()
        if self._obstacle:
            return self.algorithm.update(batch, progress)
        self.inputs.refresh()
        with self.sums.raising():
            return self.run(batch, progress)

    def count(self, norms: np.ndarray, optimiser: Optimiser | None = None) -> None:
        """Tells an optimiser of the steps that the kernels have taken. It raises if the run has diverged."""
        optimiser = optimiser or self.algorithm.optimiser
        optimiser.updates += len(norms)
        optimiser.count_steps(norms.tolist())


class NativeReplayUpdate(WholeUpdate):
    """Takes the gradient steps of an algorithm that samples from replay, many in one call."""

    algorithm: DQN | SAC
    python_methods = WholeUpdate.python_methods - {"__init__"}  # which could bring other critics or targets

    def run(self, batch: Samples, progress: float) -> Metrics:
        metrics: Metrics = {}
        for joined in batch.joined(max(1, _MOST_VALUES // (batch.size * self.inputs.columns))):
            metrics |= self.learn(joined, batch.size)
        return metrics | self.algorithm.set_exploration(progress)

    @abstractmethod
    def learn(self, joined: Transitions, size: int) -> Metrics:
        """Takes a gradient step on each `size` of the transitions, in order."""

    def transition_fields(self, joined: Transitions, size: int) -> dict[str, object]:
        """Returns the fields that each such kernel has. The kernel writes its errors to where `joined` keeps them."""
        steps, rows = joined.rewards.shape
        gamma = self.algorithm.config.gamma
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
            "discounts": np.full((steps, rows), np.asarray(discounts(gamma, joined.durations)), np.float32),
            "errors": errors.numpy(),
        }
