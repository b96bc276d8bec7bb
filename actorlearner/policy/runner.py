"""Defines what runs a policy's step, wherever its network is. It imports no torch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from actorlearner.data.rollout import Array

Arrays = dict[str, Array]


class Carry(NamedTuple):
    """Holds what a policy remembers, with a row for each env or agent."""

    core: Array  # the recurrent state, [N, S]
    stacks: tuple[Array, ...] = ()  # one for each frame stack
    last: Mapping[str, Array] = {}  # the last action, by the keys of its leaves, if the policy sees it

    def rows(self, slots: np.ndarray) -> "Carry":
        # Slicing is several times quicker than gathering, and an empty state has nothing to gather.
        can_slice = not self.core.shape[1] and len(slots) <= self.core.shape[0]
        core = self.core[: len(slots)] if can_slice else self.core[slots]
        return Carry(core, tuple(stack[slots] for stack in self.stacks), {k: x[slots] for k, x in self.last.items()})


class Choice(NamedTuple):
    """Holds flat actions, their log-probabilities [N], and the recurrent state after them."""

    actions: Arrays
    log_prob: Array
    core: Array


class Runner:
    """Takes the two halves of `policy.step.step` in one place: in torch, in the kernels, or on a server.

    It remembers nothing of earlier steps. It takes NumPy arrays or tensors, and may return either. The defaults
    are those of a policy with no weights, memory or front end.
    """

    def blank(self, count: int) -> Carry:
        """Returns a carry of zeros."""
        return Carry(np.zeros((count, 0), np.float32))

    def refresh(self) -> None:
        """Takes up weights that may have changed."""

    def reseed(self, seed: int) -> None:
        """Draws the next actions' noise from this seed, so that steps with the same seed have the same noise."""
        raise NotImplementedError("only a runner that draws for one actor can hold its noise")

    def observe(self, raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
        """Returns observations as a rollout stores them. `first` marks the rows whose episode starts with them."""
        return dict(raw), carry

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        """Chooses actions for what `observe` returned. `slots` says whose the rows are, if not everyone's."""
        raise NotImplementedError
