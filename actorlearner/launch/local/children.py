"""A supervised actor or evaluation, wherever it runs, and the usual place: a process on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Protocol

from actorlearner import processes
from actorlearner.actor import Actor
from actorlearner.errors import EnvFault, RunFailed, UsageError
from actorlearner.launch.local.janitor import Janitor, signal_family
from actorlearner.runs.console import print_messages

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


class Child(Protocol):
    pid: int | None  # if it is on this machine

    def waits_for_room(self) -> bool:
        """Whether a cluster has yet to find it a place."""

    def ending(self, seconds: float = 0) -> tuple[str, str] | None:
        """Once it has ended: its own report, if it left one, and how it ended."""

    def terminate(self) -> None:
        """Asks it to close its envs and end."""

    def reap(self) -> None:
        """Ends whatever is left of it, and of the processes that its envs started."""


def report_of(work: Callable[..., None], *args: Connection) -> str:
    """Does the work, and says what went wrong. A report starts with U if starting again cannot help."""
    print_messages(quiet=True)
    try:
        work(*args)
    except UsageError as error:
        return f"U: {error}"
    except RunFailed as error:
        return f"E{',' if isinstance(error, EnvFault) and str(error).startswith('env ') else ':'} {error}"
    except Exception:
        return f"E raised:\n{traceback.format_exc().rstrip()}"
    return ""


class LocalChild:
    def __init__(self, janitor: Janitor, work: Callable[..., None], name: str, *pipes: Connection) -> None:
        self._janitor, self._report = janitor, ""
        self._errors, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            self._process = processes.start(_main, work, name=name, handles=(theirs, pipes))
        self.pid = self._process.pid
        janitor.tell(f"+{self.pid}")

    @classmethod
    def acting(cls, janitor: Janitor, actor: Actor) -> "LocalChild":
        return cls(janitor, actor.run, f"actor-{actor.id}")

    def waits_for_room(self) -> bool:
        return False

    def ending(self, seconds: float = 0) -> tuple[str, str] | None:
        self._process.join(seconds)
        if not self._errors.closed and self._errors.poll():
            with suppress(EOFError, OSError):
                self._report = self._errors.recv_bytes().decode()
            self._process.join(2)
        elif self._process.is_alive():
            return None
        code = self._process.exitcode or 0
        return self._report, f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    def terminate(self) -> None:
        self._process.terminate()

    def reap(self) -> None:
        if self.pid and not self._errors.closed:
            if self._process.is_alive():
                signal_family(self.pid, _KILL)
            with suppress(OSError, AttributeError):
                os.killpg(self.pid, _KILL)
            self._process.join(5)
            self._errors.close()
            self._janitor.tell(f"-{self.pid}")


def _main(errors: Connection, pipes: tuple[Connection, ...], work: Callable[..., None]) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, _leave)
    if report := report_of(work, *pipes):
        errors.send_bytes(report.encode(errors="backslashreplace"))
        sys.exit(1)


def _leave(number: int, frame: object) -> None:
    signal.signal(number, lambda *_: None)
    # Envs that are closing already are not interrupted.
    if not any(thread.name == "closing envs" for thread in threading.enumerate()):
        sys.exit(128 + number)
