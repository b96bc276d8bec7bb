"""The rewards that are learned from. Reported returns stay raw."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from actorlearner.config.schema import AlgorithmConfig
from actorlearner.moments import Moments, Total
from actorlearner.rollout import Rollout

_CLIP = 10.0


class Rewards:
    """Clips, normalises and scales, in that order."""

    def __init__(self, config: AlgorithmConfig, total: Total) -> None:
        self._config, self._total = config, total
        self._moments = Moments(1)
        self._returns = np.zeros(0)  # discounted, so far, by slot

    def shape(self, rollout: Rollout) -> Rollout:
        config, reward = self._config, rollout.reward
        if config.reward_min is not None or config.reward_max is not None:
            reward = reward.clip(config.reward_min, config.reward_max)
        if config.normalise_rewards:
            self._observe(reward, rollout)
            # The mean has a share, so that returns which are large and all but equal are not blown up.
            spread = float(np.sqrt(self._moments.variance + (self._moments.mean / 3) ** 2 + 1e-16)[0])
            reward = (reward / np.float32(spread)).clip(-_CLIP, _CLIP)
        return replace(rollout, reward=reward * np.float32(config.reward_scale))

    def _observe(self, reward: np.ndarray, rollout: Rollout) -> None:
        if (missing := rollout.slots.max() + 1 - len(self._returns)) > 0:
            self._returns = np.pad(self._returns, (0, missing))
        returns, decay = reward.astype(float), self._config.gamma * ~rollout.resets
        carried = self._returns[rollout.slots]
        for row, factor in zip(returns, decay, strict=True):
            row += carried
            carried = row * factor
        self._returns[rollout.slots] = carried
        self._moments.add(returns[rollout.counted][:, None], self._total)

    def state_dict(self) -> dict[str, Any]:
        return self._moments.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._moments.restore(state)
