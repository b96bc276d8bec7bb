"""Gets the main thread out of an env that does not return, since an env must be called on the thread that made it."""

import logging
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import FrameType

from actorlearner.envs.adapters.adapter import Closers
from actorlearner.errors import RunFailed

log = logging.getLogger(__name__)
CLOSE_SECONDS = 8.0
CLOSING_THREAD = "closing envs"  # a thread of this name exists while envs are closing
_TICK_SECONDS = 0.25
_SIGNAL = getattr(signal, "SIGURG", None)  # it does nothing by default, and programs hardly ever use it
_HEED_SECONDS = 5.0
_LAST_SECONDS = 30.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SIGNAL_SECONDS = 2.0  # that a step may still take once the run has been told to stop


class Stalled(BaseException):
    """Interrupts an env, whose own `except Exception` must not catch it. The message says where the env was."""


class EnvCutOff(RunFailed):
    """An env was interrupted because it did not finish its step after a signal to stop."""


class StallTimer:
    """Raises `Stalled` in the main thread when `seconds()` pass without a `beat`, while it is `running`.

    A signal reaches neither another thread nor compiled code that ignores it. Then `on_unheeded` is called once, on
    the timer's thread.
    """

    def __init__(self, seconds: Callable[[], float], on_unheeded: Callable[[], None], name: str) -> None:
        self.running = False
        self._seconds = seconds
        self._on_unheeded = on_unheeded
        self._waited = 0.0  # counted in ticks, so that the time in which the whole job is paused does not count
        self.closed = threading.Event()
        self._signal = _SIGNAL if threading.current_thread() is threading.main_thread() else None
        self._handler_before = self._signal and signal.signal(self._signal, self._interrupt)
        self._thread = threading.Thread(target=self._watch, args=(threading.get_ident(),), name=name, daemon=True)
        self._thread.start()

    def beat(self) -> None:
        self._waited = 0.0

    def close(self) -> None:
        self.running = False
        self.closed.set()
        self._thread.join()
        if self._signal:
            signal.signal(self._signal, self._handler_before or signal.SIG_DFL)

    def _watch(self, watched: int) -> None:
        unheeded = 0.0
        while not self.closed.wait(_TICK_SECONDS):
            self._waited = self._waited + _TICK_SECONDS if self.running else 0.0
            unheeded = unheeded + _TICK_SECONDS if self._waited >= self._seconds() else 0.0
            if unheeded and self._signal:
                signal.pthread_kill(watched, self._signal)
            if unheeded == _HEED_SECONDS:
                self._on_unheeded()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.running and self._waited >= self._seconds():
            self.beat()
            stack = traceback.extract_stack(frame)
            if not any(entry.filename.endswith("bdb.py") or "pydevd" in entry.filename for entry in stack):  # debuggers
                raise Stalled(_innermost_frames(stack))
        elif callable(self._handler_before):  # the ranks' watchdog, or another timer, sends the same signal
            self._handler_before(number, frame)


def _innermost_frames(stack: traceback.StackSummary) -> str:
    """Returns the last lines of the env's own code, which are those that this package has called."""
    last = max(index for index, entry in enumerate(stack) if entry.filename.startswith(_PACKAGE))
    own = [entry for entry in stack[last + 1 :] if not entry.filename.endswith(("threading.py", "futures/_base.py"))]
    return "".join(traceback.format_list(own[-3:])).rstrip() or "  a thread or a process of its own"


def close_each(closers: Closers) -> None:
    """Closes envs in the reverse order of their making, and shows the errors that they raise."""
    while closers:
        try:
            closers.pop()()
        except (Exception, SystemExit):
            log.warning(f"an env raised an error when it was closed:\n{traceback.format_exc().rstrip()}")


def close_in_time(closers: Closers) -> None:
    """Closes envs on this thread. Once CLOSE_SECONDS are over, the rest are left when one of them takes a second."""
    limits = [CLOSE_SECONDS, 1.0]
    on_main_thread = threading.current_thread() is threading.main_thread()

    def wait_longer() -> None:
        log.warning("waiting for an env to close, which cannot be interrupted")
        # Such a main thread does not even run the handlers of Ctrl-C and SIGTERM.
        if on_main_thread and not timer.closed.wait(_LAST_SECONDS):
            log.error("the env did not close, so this process ends here. What was saved is whole.")
            os._exit(1)

    with closing(StallTimer(lambda: limits[0], wait_longer, CLOSING_THREAD)) as timer:
        try:
            timer.running = True
            close_each(closers)
        except Stalled as where:
            log.warning(f"an env did not close within {CLOSE_SECONDS:g} s; going on without it. It was in:\n{where}")
            del limits[0]
            try:
                close_each(closers)
            except Stalled:
                closers.clear()


@contextmanager
def exit_as_failure(env: str) -> Iterator[None]:
    """Keeps an env's `sys.exit` from ending this process as if all were well."""
    try:
        yield
    except SystemExit as error:
        where = "".join(traceback.format_tb(error.__traceback__)[-1:]).rstrip()
        raise RunFailed(f"env {env} called sys.exit({error.code!r}), in:\n{where}") from None


class InlineGuard:
    """Does for envs in the learner's own process what the supervisor does for actors: it names those that hang or exit.

    `abandon` is called on another thread with the failure, if the env is stuck where no signal reaches it.
    """

    def __init__(self, env: str, received_signal: Callable[[], int], abandon: Callable[[RunFailed], None]) -> None:
        self._env = env
        self._received_signal = received_signal
        self._timeout = 0.0
        nowhere = "  code that cannot be interrupted"
        self._timer = StallTimer(self._seconds, lambda: abandon(self._failure(nowhere)), "watching envs")
        self.beat = self._timer.beat
        self.close = self._timer.close

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        """Raises an error if the block goes `timeout` seconds without a `beat`, or a few after a signal to stop."""
        self._timeout = timeout
        self._timer.beat()
        self._timer.running = True
        try:
            with exit_as_failure(self._env):
                yield
        except Stalled as where:
            raise self._failure(where) from None
        finally:
            self._timer.running = False

    def _seconds(self) -> float:
        return min(self._timeout, _SIGNAL_SECONDS) if self._received_signal() else self._timeout

    def _failure(self, where: object) -> RunFailed:
        if self._received_signal():
            return EnvCutOff(f"env {self._env} was cut off in the middle of a step, in:\n{where}")
        return RunFailed(
            f"env {self._env} was stuck, with no step in {self._timeout:g} s (--actor-timeout), in:\n{where}\n"
            "With --actors 1 or more, a stuck env is replaced and the run goes on."
        )
