"""Defines what the collector asks of whatever chooses the actions. It imports no torch."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from actorlearner.rollout import Rollout, RolloutSpec
from actorlearner.spaces import Spaces

Arrays = dict[str, np.ndarray]


class Acting(Protocol):
    """Chooses actions for a fixed set of slots, and owns their recurrent state and frame stacks.

    In a game only some agents move at a time. Then `slots` says whose the rows are, and the others keep their state.
    """

    def begin(self) -> None:
        """Starts a rollout. The weights may have changed since the last one."""

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray, slots: np.ndarray | None = None) -> Arrays:
        """Returns observations as a rollout stores them. `first` marks the slots whose episode starts with them."""

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        """Returns the final observations of `slots` as a rollout stores them, and changes no state."""

    def reseed(self, seed: int) -> None:
        """Draws the next actions' noise from this seed, so that steps with the same seed have the same noise."""

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        """Starts choosing actions for prepared observations."""

    def result(self) -> Arrays:
        """Returns the actions for the observations that were submitted last."""

    def log_probs(self) -> np.ndarray:
        """Returns the log-probabilities of those actions. A game asks for them at each step, in place of `finish`."""

    def state(self) -> np.ndarray:
        """Returns a copy of the recurrent state, [B, S]."""

    def finish(self, rollout: Rollout) -> None:
        """Fills in the log-probabilities of the actions since `begin`, which costs less than doing so at each step."""


class Policies(Protocol):
    """Stands for the learner's policies in an actor, wherever they run. Each is known by its name."""

    fingerprint: str  # of the weights' layout, which the learner compares with its own
    version: int  # how many batches the weights that act from now on have learned from, at least
    spaces: dict[str, Spaces]  # that each was built for

    def rollout_spec(self, policy: str, length: int, envs: int) -> RolloutSpec:
        """Describes a policy's rollouts from so many envs."""

    def acting(self, policy: str, slots: np.ndarray, seed: int) -> Acting:
        """Returns what chooses a policy's actions for these slots of the learner's."""

    def load(self, grant: Mapping[str, Any]) -> None:
        """Moves on to the weights that a grant brings."""


# Makes the `Acting` for these slots of the learner's, with this seed.
MakeActing = Callable[[np.ndarray, int], Acting]
