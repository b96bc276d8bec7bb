"""Envs for scoring and filming."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.toys import Toy


class Uneven(Toy):
    """Half of its episodes last one step, and the others `long`."""

    def __init__(self, long=40):
        super().__init__()
        self.long = long

    def reset(self, **settings):
        result = super().reset(**settings)
        self.length = self.long if self.np_random.random() < 0.5 else 1
        return result


class Drawn(Toy):
    """Its frames have odd sides, and their red counts the steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((33, 47, 3), (40 * self.t, 0, 200), np.uint8)


def asked(render_mode=None):
    env = Drawn()
    env.render_mode = render_mode
    return env


def vector(num_envs):
    return gym.vector.SyncVectorEnv([Drawn] * num_envs)


gym.register("Drawn-v0", lambda: Drawn())


class Unwell(Toy):
    """Goes wrong outside the learner's process, and leaves its process id in `folder`."""

    def __init__(self, fault, folder):
        super().__init__()
        self.fault, self.folder, self.learner = fault, Path(folder), Path(folder, "learner")
        if not self.learner.exists():
            self.learner.write_text(str(os.getpid()))

    def reward(self, action):
        if os.getpid() != int(self.learner.read_text()):
            (self.folder / f"pid-{os.getpid()}").touch()
            {"raise": lambda: 1 / 0, "crash": lambda: os._exit(7), "block": lambda: time.sleep(1e6)}[self.fault]()
        return 1.0
