"""A Pendulum that waits 20 ms at each step, as an env does that asks a robot or another program."""

import time
from typing import Any

import gymnasium as gym


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return self.env.step(action)


def make() -> gym.Env:
    return Slow(gym.make("Pendulum-v1"))
