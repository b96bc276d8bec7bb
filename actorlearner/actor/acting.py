"""Keeps what a policy carries from one step to the next, wherever its network runs. It imports no torch."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from actorlearner.actor.held_noise import HeldNoise
from actorlearner.data.rollout import Array, RolloutSpec
from actorlearner.data.spaces import Spaces
from actorlearner.policy.runner import Arrays, Carry, Choice, Runner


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
