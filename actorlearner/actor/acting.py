"""Keeps what a policy carries from one step to the next, wherever its network runs. It imports no torch."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.data.rollout import Array, RolloutSpec
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.policy import feedback
from actorlearner.policy.runner import Arrays, Carry, Choice, Runner

_LONGEST_HOLD = 100
_REMEMBERED_EPISODES = 20
_FRACTION_OF_TIME = 0.3


class Policies(Protocol):
    """Holds one version of some policies, each under its name: those that learn, a past self, or random play."""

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

    def __init__(
        self, runner: Runner, size: int, noise: "HeldNoise | None" = None, fed_back: Sequence[Leaf] = ()
    ) -> None:
        """Adds the last action and reward to the observations, if they have leaves that are `fed_back`."""
        self.runner = runner
        self.noise = noise
        self._carry = runner.blank(size)
        self._last = {leaf.key: np.zeros((size, *leaf.shape), leaf.dtype) for leaf in fed_back}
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

    def note_reward(self, reward: Array) -> None:
        """Takes what the last step of all slots has paid."""
        if feedback.REWARD in self._last:
            self._last[feedback.REWARD][:, 0] = reward

    def observe(self, raw: Mapping[str, Array], first: Array, slots: np.ndarray | None = None) -> Arrays:
        """Returns observations as a rollout stores them, and forgets the episodes before those that are `first`."""
        raw = feedback.shown(raw, self._last, first) if self._last else raw
        obs, carry = self.runner.observe(raw, self._rows(slots), first)
        self._keep(carry, slots)
        return obs

    def final(self, raw: Mapping[str, Array], slots: np.ndarray | None) -> tuple[Arrays, Array]:
        """Returns final observations as a rollout stores them, and the state that meets them. It keeps nothing."""
        raw = feedback.shown(raw, {key: array[slots] for key, array in self._last.items()}, None)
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
        for key, array in feedback.remembered(choice.actions, self._last).items() if self._last else ():
            self._last[key][:] = as_array(array)
        return choice

    def _rows(self, slots: np.ndarray | None) -> Carry:
        return self._carry if slots is None else self._carry.rows(slots)

    def _keep(self, carry: Carry, slots: np.ndarray | None) -> None:
        if slots is None:
            self._carry = carry
        elif self._remembers:
            for table, rows in zip((self._carry.core, *self._carry.stacks), (carry.core, *carry.stacks), strict=True):
                table[slots] = rows


class HeldNoise:
    """Holds the noise of exploration for several steps, so that a policy that knows nothing yet does not only dither.

    It gives the seed of each step's noise. A step that has the last one's seed draws the same noise for each env.
    A seed lasts n steps or more with the chance 1/n, which makes the noise pink (Eberhard et al. 2023) and the
    durations those of Dabney et al. 2021. None lasts longer than an episode, and the limit falls to one step over
    the second half of --held-noise-steps, or of 30% of --max-seconds if that is sooner.
    """

    def __init__(self, config: Config, seed: int) -> None:
        self._batches = config.actor.held_noise_steps / config.batch_steps
        self._start, self._seconds = time.monotonic(), _FRACTION_OF_TIME * (config.run.max_seconds or math.inf)
        self._rng = np.random.default_rng([seed, 2])
        self._episode_length: float | None = None
        self._longest = 1
        self._seed = 0
        self._steps_left = 0

    def begin(self, version: int) -> None:
        """Starts a rollout with weights that have learned from `version` batches."""
        spent = max(version / self._batches, (time.monotonic() - self._start) / self._seconds)
        strength = min(max(2 - 2 * spent, 0.0), 1.0)
        self._longest = round(min(self._episode_length or _LONGEST_HOLD, _LONGEST_HOLD) ** strength)

    def observe(self, lengths: np.ndarray) -> None:
        """Takes in the lengths of episodes that have ended."""
        mean = float(lengths.mean())
        before = self._episode_length or mean
        self._episode_length = before + (mean - before) * min(1.0, len(lengths) / _REMEMBERED_EPISODES)

    def next_seed(self) -> int | None:
        """Returns the seed of the next step's noise, or None once noise is no longer held."""
        if self._longest <= 1:
            return None
        if not self._steps_left:
            self._seed = int(self._rng.integers(2**63))
            self._steps_left = min(self._longest, int(1 / (1 - self._rng.random())))
        self._steps_left -= 1
        return self._seed
