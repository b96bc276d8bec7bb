"""Sleepy envs with a simulator process, which commit the fault that the soak orders."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from sleepy import Sleepy

FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "hang": lambda: time.sleep(1e6),
    "chdir": lambda: os.chdir("/"),
}


class Simulator:
    """Looks at each step for a file in `orders` that is named after its env's process, and holds a fault's name."""

    def __init__(self, orders: str) -> None:
        self._order = Path(orders, str(os.getpid()))
        self._process = subprocess.Popen(["sleep", "1000000"], start_new_session=True)

    def step(self) -> None:
        if self._order.exists():
            fault = self._order.read_text()
            self._order.unlink()
            FAULTS[fault]()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class Troubled(Sleepy):
    def __init__(self, num_envs: int, seconds: float, orders: str) -> None:
        super().__init__(num_envs, seconds)
        self._simulator = Simulator(orders)

    def step(self, actions: Any) -> Any:
        self._simulator.step()
        return super().step(actions)

    def close_extras(self, **settings: Any) -> None:
        self._simulator.close()


class TroubledShop(gym.Env):
    """Pays for picking the one urgent job of four. Each job takes its time, and any other wears the machine."""

    observation_space = gym.spaces.Dict(jobs=gym.spaces.Sequence(gym.spaces.Box(0, 2, (2,)), stack=True))
    action_space = gym.spaces.Discrete(4)

    def __init__(self, seconds: float, orders: str) -> None:
        self._seconds = seconds
        self._simulator = Simulator(orders)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._new_jobs(), {}

    def step(self, action: int) -> Any:
        self._simulator.step()
        time.sleep(self._seconds)
        is_urgent, length = self._jobs[action].tolist()
        info = {"wear": 1 - is_urgent, "duration": length}
        return self._new_jobs(), is_urgent, self.np_random.random() < 0.01, False, info

    def close(self) -> None:
        self._simulator.close()

    def _new_jobs(self) -> dict[str, np.ndarray]:
        urgent = self.np_random.permutation([1, 0, 0, 0])
        self._jobs = np.stack([urgent, self.np_random.uniform(0.5, 2, 4)], 1, dtype=np.float32)
        return {"jobs": self._jobs}


def most_urgent(observation: dict[str, np.ndarray]) -> int:
    return int(observation["jobs"][:, 0].argmax())
