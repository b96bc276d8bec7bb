"""Your own environment: a plain Gymnasium env needs no wrapper and no registration.

python examples/own_env.py
actorlearner train --env examples/own_env.py:Corridor --env-kwargs length=12 --steps 100k
"""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Walk to the lit end."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length: int = 8) -> None:
        self.length = length
        self.observation_space = gym.spaces.Dict(place=gym.spaces.Box(0, length, (1,)), lit=gym.spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.lit, self.steps = self.length // 2, int(self.np_random.integers(2)), 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + 2 * int(action) - 1, self.steps + 1
        won, over = self.place == self.lit * self.length, self.place in (0, self.length)
        return self._observe(), float(won), over, self.steps >= 4 * self.length, {"won": won}

    def _observe(self):
        return {"place": np.float32([self.place]), "lit": self.lit}


if __name__ == "__main__":
    import actorlearner

    result = actorlearner.train(env=Corridor, steps=50_000)
    action, _ = actorlearner.load_policy(result).predict({"place": [4.0], "lit": 1})
    print(f"with the right end lit it walks {'right' if action else 'left'}")
