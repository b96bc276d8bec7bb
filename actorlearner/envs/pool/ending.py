"""Closes a worker's envs, so that one slow env does not keep the others from closing in time."""

import threading
import traceback
from collections import deque

from actorlearner.envs.adapters.adapter import Closers

_IN_TURN_SECONDS = 1.0


def close_all(closers: Closers) -> None:
    """Closes envs in turn on the thread that made them, which some need. If that drags, the rest close at once."""
    waiting = deque(closers)

    def close_waiting() -> None:
        while True:
            try:
                close = waiting.popleft()
            except IndexError:
                return
            try:
                close()
            except (Exception, SystemExit):
                traceback.print_exc()

    def hurry() -> None:
        for _ in range(len(waiting)):
            threading.Thread(target=close_waiting, daemon=False).start()

    timer = threading.Timer(_IN_TURN_SECONDS, hurry)
    timer.start()
    close_waiting()
    timer.cancel()
