"""A sleepy env with a simulator process, which commits the fault that the soak orders."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from sleepy import Sleepy

FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(0),
    "hang": lambda: time.sleep(1e6),
    "chdir": lambda: os.chdir("/"),
}


class Troubled(Sleepy):
    """Looks at each step for a file in `orders` that is named after its process, and holds a fault's name."""

    def __init__(self, num_envs: int, seconds: float, orders: str) -> None:
        super().__init__(num_envs, seconds)
        self._order = Path(orders, str(os.getpid()))
        self._simulator = subprocess.Popen(["sleep", "1000000"], start_new_session=True)

    def step(self, actions: Any) -> Any:
        if self._order.exists():
            fault = self._order.read_text()
            self._order.unlink()
            FAULTS[fault]()
        return super().step(actions)

    def close_extras(self, **settings: Any) -> None:
        self._simulator.kill()
        self._simulator.wait()
