"""A simulator that takes time and no CPU."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class Sleepy(gym.vector.VectorEnv):
    """Each step of the batch takes `seconds`, and `factor` times that on rank 1."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = gym.spaces.Box(-1, 1, (8,)), gym.spaces.Discrete(4)

    def __init__(self, num_envs: int, seconds: float = 0.0, factor: float = 1.0, rank: int = 0) -> None:
        self.num_envs, self._seconds = num_envs, seconds * (factor if rank == 1 else 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._rng = np.random.default_rng(seed)
        return self._rng.random((self.num_envs, 8), np.float32), {}

    def step(self, actions: np.ndarray) -> Any:
        time.sleep(self._seconds)
        ended = self._rng.random(self.num_envs) < 0.01
        return self._rng.random((self.num_envs, 8), np.float32), 1.0 * (actions == 0), ended, ended & False, {}
