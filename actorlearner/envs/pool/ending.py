"""How a worker ends: its envs are closed, but nothing holds it past a deadline."""

import os
import threading
import time
import traceback
from collections import deque
from contextlib import suppress

import psutil

from actorlearner.envs.pool.host import Closers

DEADLINE_SECONDS = 4.0
_IN_TURN_SECONDS = 1.0
_WATCH_SECONDS = 0.5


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
            except Exception:
                traceback.print_exc()

    def hurry() -> None:
        for _ in range(len(waiting)):
            threading.Thread(target=close_waiting, daemon=False).start()

    timer = threading.Timer(_IN_TURN_SECONDS, hurry)
    timer.start()
    close_waiting()
    timer.cancel()


def follow(parent: int) -> None:
    """Ends this process soon after `parent`, even if an env is stuck and the closed pipe goes unseen."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_WATCH_SECONDS)
        time.sleep(DEADLINE_SECONDS)
        kill_tree(os.getpid())

    threading.Thread(target=watch, name="follow-parent", daemon=True).start()


def kill_tree(pid: int) -> None:
    """Kills a worker and the simulators that its envs started."""
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.Error):
                process.kill()
