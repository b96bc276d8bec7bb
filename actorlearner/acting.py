"""Keeps what a policy carries from one step to the next, wherever its network runs. It imports no torch."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from actorlearner.held_noise import HeldNoise
from actorlearner.rollout import Array, RolloutSpec
from actorlearner.spaces import Spaces

Arrays = dict[str, Array]


class Carry(NamedTuple):
    """Holds what a policy remembers, with a row for each env or agent."""

    core: Array  # the recurrent state, [N, S]
    stacks: tuple[Array, ...] = ()  # one for each frame stack

    def rows(self, slots: np.ndarray) -> "Carry":
        # Slicing is several times quicker than gathering, and an empty state has nothing to gather.
        can_slice = not self.core.shape[1] and len(slots) <= self.core.shape[0]
        core = self.core[: len(slots)] if can_slice else self.core[slots]
        return Carry(core, tuple(stack[slots] for stack in self.stacks))


class Choice(NamedTuple):
    """Holds flat actions, their log-probabilities [N], and the recurrent state after them."""

    actions: Arrays
    log_prob: Array
    core: Array


class Runner(Protocol):
    """Takes the two halves of `policy.step.step` in one place: in torch, in the kernels, or on a server.

    It remembers nothing of earlier steps. It takes NumPy arrays or tensors, and may return either.
    """

    def blank(self, count: int) -> Carry:
        """Returns a carry of zeros."""

    def refresh(self) -> None:
        """Takes up weights that may have changed."""

    def reseed(self, seed: int) -> None:
        """Draws the next actions' noise from this seed, so that steps with the same seed have the same noise."""

    def observe(self, raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
        """Returns observations as a rollout stores them. `first` marks the rows whose episode starts with them."""

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        """Chooses actions for what `observe` returned. `slots` says whose the rows are, if not everyone's."""


class Policies(Protocol):
    """Holds one version of some policies, each under its name: those that learn, a past self, or random play."""

    version: int  # how many batches their weights have learned from, at least
    spaces: dict[str, Spaces]  # that each was built for

    def runner(self, policy: str, slots: np.ndarray, seed: int) -> Runner:
        """Returns what runs a policy for these slots of the learner's."""


class LearningPolicies(Policies, Protocol):
    """Holds the policies whose play goes into rollouts."""

    def rollout_spec(self, policy: str, length: int, envs: int) -> RolloutSpec:
        """Describes a policy's rollouts from so many envs."""


class Acting:
    """Acts for a fixed set of slots, and keeps the carry and the noise of each.

    In a game only some agents move at a time. Then `slots` says whose the rows are, and the others keep their carry.
    """

    def __init__(self, runner: Runner, size: int, noise: HeldNoise | None = None) -> None:
        self.runner = runner
        self.noise = noise
        self._carry = runner.blank(size)
        self._remembers = bool(self._carry.core.shape[1] or self._carry.stacks)

    @property
    def core(self) -> Array:
        """Returns the recurrent state of all slots. A step of all slots replaces it, and never changes it."""
        return self._carry.core

    def begin(self, version: int = 0) -> None:
        """Starts a rollout. The weights may have changed since the last one."""
        self.runner.refresh()
        if self.noise:
            self.noise.begin(version)

    def observe(self, raw: Mapping[str, Array], first: Array, slots: np.ndarray | None = None) -> Arrays:
        """Returns observations as a rollout stores them, and forgets the episodes before those that are `first`."""
        obs, carry = self.runner.observe(raw, self._rows(slots), first)
        self._keep(carry, slots)
        return obs

    def final(self, raw: Mapping[str, Array], slots: np.ndarray | None) -> tuple[Arrays, Array]:
        """Returns final observations as a rollout stores them, and the state that meets them. It keeps nothing."""
        obs, carry = self.runner.observe(raw, self._rows(slots), None)
        return obs, carry.core

    def choose(self, obs: Mapping[str, Array], slots: np.ndarray | None = None) -> Choice:
        """Chooses actions for what `observe` returned, and moves the recurrent state on."""
        if self.noise and (seed := self.noise.next_seed()) is not None:
            self.runner.reseed(seed)
        choice = self.runner.choose(obs, self.core if slots is None else Carry(self.core).rows(slots).core, slots)
        if slots is None:
            self._carry = Carry(choice.core, self._carry.stacks)
        elif self._remembers:
            self._carry.core[slots] = choice.core
        return choice

    def _rows(self, slots: np.ndarray | None) -> Carry:
        return self._carry if slots is None else self._carry.rows(slots)

    def _keep(self, carry: Carry, slots: np.ndarray | None) -> None:
        if slots is None:
            self._carry = carry
        elif self._remembers:
            for table, rows in zip((self._carry.core, *self._carry.stacks), (carry.core, *carry.stacks), strict=True):
                table[slots] = rows
