"""Follows the length of a run's episodes, and gives the discount that suits it."""

from collections.abc import Mapping

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.data.moments import AllReduce
from actorlearner.data.rollout import Rollout

_REMEMBERED_EPISODES = 50
# The fewest and the most steps that the discount looks ahead. Fewer than 100 would prefer a quick, small reward to a
# later, larger one. But hindsight's values differ only by the discount's powers, which must be told apart.
_HORIZONS = (100, 1000)
_HINDSIGHT_HORIZONS = (10, 100)


class Horizon:
    """Holds the mean length of the recent episodes of all ranks."""

    def __init__(self, config: Config, all_reduce: AllReduce) -> None:
        self._given = config.algorithm.gamma
        self._limits = _HINDSIGHT_HORIZONS if config.replay.hindsight else _HORIZONS
        self._all_reduce = all_reduce
        self._episodes = 0.0
        self._mean_length = 0.0

    def observe(self, rollout: Rollout) -> None:
        """Takes in a batch's episodes, unless the discount is fixed. All ranks call this together."""
        if self._given is not None:
            return
        lengths = rollout.episodes.get("length", ())
        count, steps = self._all_reduce(np.array([len(lengths), np.sum(lengths)], float)).tolist()
        if count:
            self._episodes = min(self._episodes, _REMEMBERED_EPISODES) + count
            self._mean_length += (steps - count * self._mean_length) / self._episodes

    @property
    def gamma(self) -> float:
        """Returns --gamma, or else the discount that looks about one episode ahead."""
        fewest, most = self._limits
        return 1 - 1 / min(max(self._mean_length, fewest), most) if self._given is None else self._given

    def state_dict(self) -> dict[str, float]:
        return {"episodes": self._episodes, "mean_length": self._mean_length}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._episodes = state["episodes"]
        self._mean_length = state["mean_length"]
