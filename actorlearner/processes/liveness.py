"""Notices that something is stuck: an env, an actor, an evaluation or a rank.

Whatever works notes its progress, and whatever waits for it asks a `Silence` how long ago that was. A thread that may
get stuck itself cannot ask, so a `Watchdog` asks for it.
"""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

LOOK_SECONDS = 0.25
_PAUSE_SECONDS = 2.0  # a watcher that has not looked for this long was not running
_SIGNAL = getattr(signal, "SIGURG", None)  # it does nothing by default, and programs hardly ever use it


class Silence:
    """Measures how long some work has made no progress. The time in which the whole job is paused does not count.

    One thread calls `seconds`, at least once a second, and a longer gap between its calls is taken for a pause.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._looked = time.monotonic()
        self._has_moved = False
        self._progress: object = None

    def beat(self) -> None:
        """Notes progress. Any thread may call it, and it is cheap enough to call after every env step."""
        self._has_moved = True

    def seconds(self, progress: object = None) -> float:
        """Returns the time since the last `beat`, or since `progress` last changed, which may be a count of beats."""
        now = time.monotonic()
        gap = now - self._looked
        self._looked = now
        if self._has_moved or progress != self._progress:
            self._has_moved = False
            self._progress = progress
            self._seconds = 0.0
        else:
            self._seconds += gap if gap < _PAUSE_SECONDS else LOOK_SECONDS
        return self._seconds


class Watchdog:
    """Interrupts the main thread when `is_stuck` says so, by a signal whose handler calls `interrupt` with the frame.

    A signal reaches neither another thread nor compiled code that ignores it. So if `is_stuck` still holds after
    `grace` seconds, `give_up` is called, once. It and `is_stuck` are called on the watchdog's own thread.
    """

    def __init__(
        self,
        name: str,
        is_stuck: Callable[[], bool],
        interrupt: Callable[[FrameType | None], None],
        grace: float,
        give_up: Callable[[], None],
    ) -> None:
        self.closed = threading.Event()
        self._is_stuck = is_stuck
        self._interrupt = interrupt
        self._grace = grace
        self._give_up = give_up
        self._is_due = False  # whether the next signal is this watchdog's
        self._signal = _SIGNAL if threading.current_thread() is threading.main_thread() else None
        self._handler_before = self._signal and signal.signal(self._signal, self._handle)
        self._thread = threading.Thread(target=self._watch, args=(threading.get_ident(),), name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.closed.set()
        self._thread.join(self._grace)  # `is_stuck` may be waiting for another machine
        if self._signal:
            signal.signal(self._signal, self._handler_before or signal.SIG_DFL)

    def _watch(self, watched: int) -> None:
        while not self.closed.wait(LOOK_SECONDS):
            if self._is_stuck():
                self._interrupt_until_free(watched)

    def _interrupt_until_free(self, watched: int) -> None:
        unheeded = Silence()
        has_given_up = False
        self._is_due = True
        while True:
            if self._is_due and self._signal:
                signal.pthread_kill(watched, self._signal)
            if self.closed.wait(LOOK_SECONDS) or not self._is_stuck():
                break
            if not has_given_up and unheeded.seconds() >= self._grace:
                has_given_up = True
                self._give_up()
        self._is_due = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_due and not self.closed.is_set():
            self._is_due = False
            self._interrupt(frame)
        elif callable(self._handler_before):  # another watchdog sends the same signal
            self._handler_before(number, frame)
