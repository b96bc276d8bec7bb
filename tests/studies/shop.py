"""A small env whose right answers can be worked out."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 10


class Shop(gym.Env):
    """A customer offers a price from 0 to 1, times the day's `boom`. A sale uses one unit of stock."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, rent=0.0):
        self.rent = rent

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = self.np_random.random(STEPS + 1).astype(np.float32) * (options or {}).get("boom", 1)
        self.t = 0
        return self.prices[:1], {}

    def step(self, action):
        self.t += 1
        info = {"sold": int(action), "hour": self.t, "rent": self.rent, "note": "text"}
        return self.prices[self.t : self.t + 1], float(action * self.prices[self.t - 1]), self.t == STEPS, False, info


def prices(seed):
    return np.random.default_rng(seed).random(STEPS + 1).astype(np.float32)[:STEPS]


def always(observation):
    return 1


def choosy(observation):
    return int(observation[0] > 0.7)


def fails_on_seed_one(report, run):
    if run.run_dir.name == "seed-1" and not (run.run_dir.parent / "mended").exists():
        raise RuntimeError("the licence server is down")
