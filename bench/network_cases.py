"""The envs and the algorithm that networks.py and entities.py need beside public ones."""

import gymnasium as gym
import numpy as np
from torch import Tensor

from actorlearner.algorithms import PPO
from actorlearner.data.rollout import Rollout


class Crowd(gym.Env):
    """Shows 2 to 20 points, and pays for saying whether most of them lie to the right. An episode has 50 steps."""

    observation_space = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (4,), np.float32), stack=True)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        reward = float(action == self.right)
        self.steps += 1
        return self._draw(), reward, self.steps == 50, False, {}

    def _draw(self) -> np.ndarray:
        points = 2 * self.np_random.random((2 + int(19 * self.np_random.random()), 4), np.float32) - 1
        self.right = 2 * np.count_nonzero(points[:, 0] > 0) > len(points)
        return points


class Queue(gym.Env):
    """Shows `count` jobs, and pays the first number of the one that is picked. An episode has 50 steps."""

    observation_space = Crowd.observation_space

    def __init__(self, count: int, room: int) -> None:
        self.count = count
        self.action_space = gym.spaces.Discrete(room)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.jobs = self.np_random.random((self.count, 4), np.float32)
        return self.jobs, {}

    def step(self, action):
        reward = float(self.jobs[action, 0])
        self.steps += 1
        self.jobs = self.np_random.random((self.count, 4), np.float32)
        return self.jobs, reward, self.steps == 50, False, {}


class OwnRewards(PPO):
    def rewards(self, batch: Rollout) -> Tensor:
        return batch.reward - batch.terminated.float()
