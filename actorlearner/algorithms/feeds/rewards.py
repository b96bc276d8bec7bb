"""Scales the rewards that are learned from. Stored rewards and reported returns stay raw."""

import logging
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from actorlearner.config.schema import AlgorithmConfig
from actorlearner.data.moments import AllReduce, Moments, spread_of
from actorlearner.data.rollout import Array, Rollout
from actorlearner.data.spaces.conversion import as_array

log = logging.getLogger(__name__)


class RewardScaler:
    """Clips, charges for costs, normalises and scales. Only the user clips, so a rare reward keeps its weight."""

    def __init__(self, config: AlgorithmConfig, gamma: float, all_reduce: AllReduce) -> None:
        self._config = config
        self.gamma = gamma
        self.prices: Mapping[str, float] = {}  # of the costs that have a limit
        self._all_reduce = all_reduce
        self._moments = Moments(1)
        self._returns = np.zeros(0)  # discounted, so far, by slot
        self._unit = 1.0  # that rewards which are not normalised are divided by

    def scaled(self, reward: Array, costs: Mapping[str, Array] = MappingProxyType({})) -> Array:
        reward = self._net(reward, costs)
        if self._config.normalise_rewards:
            reward = reward / spread_of(self._moments)
        return reward * (self._config.reward_scale / self._unit)

    def fit_to(self, size: float) -> None:
        """Divides rewards of this usual size by the nearest power of ten, unless the user scales or clips them."""
        config = self._config
        if size and config.reward_scale == 1 and config.reward_min is None and config.reward_max is None:
            self._unit = 10.0 ** round(math.log10(size))
            if self._unit != 1:
                log.info(f"rewards are about {size:.2g} in size, and are learned in units of {self._unit:g}")

    def clipped(self, reward: Array) -> Array:
        low = self._config.reward_min
        high = self._config.reward_max
        return reward if low is None and high is None else reward.clip(low, high)

    def _net(self, reward: Array, costs: Mapping[str, Array]) -> Array:
        reward = self.clipped(reward)
        for key, cost in costs.items():
            reward = reward - self.prices.get(key, 0.0) * cost
        return reward

    def observe(self, rollout: Rollout) -> None:
        """Moves the statistics of the discounted return."""
        if not self._config.normalise_rewards:
            return
        reward, valid, counted, slots = map(as_array, (rollout.reward, rollout.valid, rollout.counted, rollout.slots))
        if (missing := slots.max() + 1 - len(self._returns)) > 0:
            self._returns = np.pad(self._returns, (0, missing))
        # A row that is no step, such as a game's padding, leaves the return as it is.
        returns = np.multiply(self._net(reward, rollout.costs), valid, dtype=float)
        decay = np.where(valid, rollout.discounts(self.gamma), 1.0) * ~as_array(rollout.terminated | rollout.truncated)
        carried = self._returns[slots]
        for row, factor in zip(returns, decay, strict=True):
            row += carried
            carried = row * factor
        self._returns[slots] = carried
        self._moments.add(returns[counted][:, None], self._all_reduce)

    def state_dict(self) -> dict[str, Any]:
        return self._moments.state() | ({} if self._unit == 1 else {"unit": self._unit})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.restore(state)
        self._unit = 1.0 if self._config.normalise_rewards else state.get("unit", 1.0)
