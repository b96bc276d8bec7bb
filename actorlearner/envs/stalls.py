"""Gets the main thread out of an env that does not return, since an env must be called on the thread that made it."""

import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import FrameType

from actorlearner.envs.adapters.adapter import Closers
from actorlearner.errors import RunFailed
from actorlearner.processes.liveness import Silence, Watchdog

log = logging.getLogger(__name__)
CLOSE_SECONDS = 8.0
CLOSING_THREAD = "closing envs"  # a thread of this name exists while envs are closing
_HEED_SECONDS = 5.0
_LAST_SECONDS = 30.0
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SIGNAL_SECONDS = 2.0  # that a step may still take once the run has been told to stop


class Stalled(BaseException):
    """Interrupts an env, whose own `except Exception` must not catch it. The message says where the env was."""


class EnvCutOff(RunFailed):
    """An env was interrupted because it did not finish its step after a signal to stop."""


def _stall(silence: Silence, frame: FrameType | None) -> None:
    """Raises `Stalled` with the last lines of the env's own code, unless a debugger is what holds it up."""
    silence.beat()
    stack = traceback.extract_stack(frame)
    if any(entry.filename.endswith("bdb.py") or "pydevd" in entry.filename for entry in stack):
        return
    last = max(index for index, entry in enumerate(stack) if entry.filename.startswith(_PACKAGE))
    own = [entry for entry in stack[last + 1 :] if not entry.filename.endswith(("threading.py", "futures/_base.py"))]
    raise Stalled("".join(traceback.format_list(own[-3:])).rstrip() or "  a thread or a process of its own")


def close_each(closers: Closers) -> None:
    """Closes envs in the reverse order of their making, and shows their errors. Several threads may share the work."""
    while True:
        try:
            close = closers.pop()
        except IndexError:
            return
        try:
            close()
        except (Exception, SystemExit):
            log.warning(f"an env raised an error when it was closed:\n{traceback.format_exc().rstrip()}")


def close_in_time(closers: Closers) -> None:
    """Closes envs on this thread. Once CLOSE_SECONDS are over, the rest get one second more."""
    silence = Silence()
    limit = CLOSE_SECONDS
    on_main_thread = threading.current_thread() is threading.main_thread()

    def wait_longer() -> None:
        log.warning("waiting for an env to close, which cannot be interrupted")
        # Such a main thread does not even run the handlers of Ctrl-C and SIGTERM.
        if on_main_thread and not watchdog.closed.wait(_LAST_SECONDS):
            log.error("the env did not close, so this process ends here. What was saved is whole.")
            os._exit(1)

    interrupt = partial(_stall, silence)
    watchdog = Watchdog(CLOSING_THREAD, lambda: silence.seconds() >= limit, interrupt, _HEED_SECONDS, wait_longer)
    with closing(watchdog):
        try:
            close_each(closers)
        except Stalled as where:
            log.warning(f"an env did not close within {CLOSE_SECONDS:g} s; going on without it. It was in:\n{where}")
            limit = 1.0
            with suppress(Stalled):
                close_each(closers)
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
        self._is_watching = False
        self._silence = Silence()
        nowhere = "  code that cannot be interrupted"
        self._watchdog = Watchdog(
            "watching envs", self._is_stuck, self._interrupt, _HEED_SECONDS, lambda: abandon(self._failure(nowhere))
        )
        self.beat = self._silence.beat
        self.close = self._watchdog.close

    @contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        """Raises an error if the block goes `timeout` seconds without a `beat`, or a few after a signal to stop."""
        self._timeout = timeout
        self.beat()
        self._is_watching = True
        try:
            with exit_as_failure(self._env):
                yield
        except Stalled as where:
            raise self._failure(where) from None
        finally:
            self._is_watching = False

    def _is_stuck(self) -> bool:
        limit = min(self._timeout, _SIGNAL_SECONDS) if self._received_signal() else self._timeout
        return self._is_watching and self._silence.seconds() >= limit

    def _interrupt(self, frame: FrameType | None) -> None:
        if self._is_watching:
            _stall(self._silence, frame)

    def _failure(self, where: object) -> RunFailed:
        if self._received_signal():
            return EnvCutOff(f"env {self._env} was cut off in the middle of a step, in:\n{where}")
        return RunFailed(
            f"env {self._env} was stuck, with no step in {self._timeout:g} s (--actor-timeout), in:\n{where}\n"
            "With --actors 1 or more, a stuck env is replaced and the run goes on."
        )
