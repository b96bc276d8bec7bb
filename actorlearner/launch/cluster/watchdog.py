"""Ends a rank that the others have given up on. Its main thread is stuck, so it cannot find that out itself."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from actorlearner.group import RankLost, Ranks

log = logging.getLogger(__name__)
_GRACE_SECONDS = 10.0


@contextmanager
def watched(group: Ranks) -> Iterator[None]:
    """Interrupts the block if it gets stuck, so that rank 0 saves. If that fails, it ends the process."""
    over = threading.Event()
    reasons: list[str] = []
    interrupts = hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()

    def interrupt(number: int, frame: object) -> None:
        if reasons and not over.is_set():
            raise RankLost(reasons.pop())

    def watch() -> None:
        while not over.wait(0.5):
            if reason := group.reason_others_gave_up():
                reasons.append(reason)
                if interrupts:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
                if not over.wait(_GRACE_SECONDS) and group.reason_others_gave_up():
                    log.error(f"{reason} It cannot be interrupted, and ends without saving.")
                    os._exit(1)

    before = signal.signal(signal.SIGURG, interrupt) if interrupts else None
    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(1)
        with suppress(TypeError):
            if interrupts:
                signal.signal(signal.SIGURG, before)
