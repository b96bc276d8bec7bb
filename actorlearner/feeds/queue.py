"""The feed of on-policy algorithms: each batch of rollouts is learned from once."""

from collections.abc import Mapping
from typing import Any

from actorlearner.feeds.device import Mover
from actorlearner.rollout import Rollout


class QueueFeed:
    def __init__(self, mover: Mover) -> None:
        self._mover = mover

    def batch(self, rollout: Rollout, progress: float) -> Any:
        with self._mover.moving() as move:
            return rollout.map(move)

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A queue holds nothing between batches."""
