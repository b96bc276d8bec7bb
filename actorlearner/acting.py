"""What the collector asks of whatever chooses the actions. It imports no torch."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from actorlearner.rollout import Rollout

Arrays = dict[str, np.ndarray]


class Acting(Protocol):
    """Chooses actions for a fixed set of slots, and owns their recurrent state and frame stacks."""

    def begin(self) -> None:
        """Starts a rollout. The weights may have changed since the last one."""

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray) -> Arrays:
        """Returns observations as a rollout stores them. `first` marks the slots whose episode starts with them."""

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        """Returns the final observations of `slots` as a rollout stores them, and changes no state."""

    def submit(self, observations: Mapping[str, np.ndarray]) -> None:
        """Starts choosing actions for prepared observations."""

    def result(self) -> Arrays:
        """Returns the actions for the observations that were submitted last."""

    def state(self) -> np.ndarray:
        """Returns a copy of the recurrent state, [B, S]."""

    def finish(self, rollout: Rollout) -> None:
        """Fills in the log-probabilities of the actions since `begin`, which costs less than doing so at each step."""


# Makes the `Acting` for these slots of the learner's, with this seed.
MakeActing = Callable[[np.ndarray, int], Acting]
