"""Follows the length of a run's episodes, and gives the discount that suits it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.data.moments import AllReduce, Moments
from actorlearner.data.rollout import DURATION, Rollout
from actorlearner.errors import UsageError

_REMEMBERED_EPISODES = 50
# The fewest and the most steps that the discount looks ahead. Fewer than 100 would prefer a quick, small reward to a
# later, larger one. But hindsight's values differ only by the discount's powers, which must be told apart.
_HORIZONS = (100, 1000)
_HINDSIGHT_HORIZONS = (10, 100)
_SHORTEST = 2e-4  # of mean durations, below which that discount would underflow


class Horizon:
    """Holds the mean length of the recent episodes of all ranks."""

    def __init__(self, config: Config, all_reduce: AllReduce, longest: int = _HORIZONS[1]) -> None:
        """`longest` is the most steps to look ahead where steps have durations."""
        self._given = config.algorithm.gamma
        self._limits = _HINDSIGHT_HORIZONS if config.replay.hindsight else _HORIZONS
        if config.env.duration_key:
            self._limits = self._limits[0], min(self._limits[1], longest)
        self._all_reduce = all_reduce
        self._durations = Moments(1)
        self._episodes = 0.0
        self._mean_length = 0.0

    def observe(self, rollout: Rollout) -> None:
        """Takes in a batch's durations and episodes. All ranks call this together."""
        if rollout.timing:
            self._durations.add(rollout.timing[DURATION][rollout.counted][:, None], self._all_reduce)
        if self._given is not None:
            return
        lengths = rollout.episodes.get("length", ())
        count, steps = self._all_reduce(np.array([len(lengths), np.sum(lengths)], float)).tolist()
        if count:
            self._episodes = min(self._episodes, _REMEMBERED_EPISODES) + count
            self._mean_length += (steps - count * self._mean_length) / self._episodes

    @property
    def durations_vary(self) -> bool:
        return bool(self._durations.variance[0] > 1e-10 * self._durations.mean[0] ** 2)

    @property
    def gamma(self) -> float:
        """Returns --gamma, or else the discount that looks about one episode ahead."""
        if self._given is not None:
            return self._given
        fewest, most = self._limits
        of_a_step = 1 - 1 / min(max(self._mean_length, fewest), most)
        if (duration := float(self._durations.mean[0] or 1)) < _SHORTEST:
            raise UsageError(
                f"steps last {duration:.2g} on average, which is too short for a discount of each unit of time. "
                "Have the env give its durations in a smaller unit."
            )
        return of_a_step ** (1 / duration)

    def state_dict(self) -> dict[str, object]:
        return {"episodes": self._episodes, "mean_length": self._mean_length, "durations": self._durations.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._episodes = state["episodes"]
        self._mean_length = state["mean_length"]
        self._durations.restore(state["durations"])
