"""Turns the first signal into a request to save and stop. A second Ctrl-C or SIGTERM ends the process at once."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from actorlearner.processes import STOP_SIGNALS

# A terminal and a wrapper such as `timeout` may each deliver what was meant as one signal.
_ECHO_SECONDS = 0.05


class Signals:
    def __init__(self, second_exits: bool = True) -> None:
        """Turn `second_exits` off under a launcher that passes signals on, where one may arrive twice."""
        self.received = 0
        self._second_exits = second_exits
        self._pid = os.getpid()
        self._first_at: float | None = None
        self._before: dict[int, Callable[..., object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # SIGHUP stays ignored under nohup.
            hangup = [signal.SIGHUP] if os.name == "posix" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL else []
            self._before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS + hangup}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._pid:  # an inline env has forked this process, and ends it with SIGTERM
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number in (signal.SIGINT, signal.SIGTERM) and self._second_exits:
            if self._first_at is not None and time.monotonic() - self._first_at > _ECHO_SECONDS:
                os._exit(128 + number)
            self._first_at = self._first_at or time.monotonic()
        if not self.received and self._second_exits:
            notice = f"\n{signal.Signals(number).name}: saving and stopping; Ctrl-C again exits at once\n"
            with suppress(OSError):  # not through logging, whose lock the interrupted code may hold
                os.write(2, notice.encode())
        self.received = self.received or int(number)
