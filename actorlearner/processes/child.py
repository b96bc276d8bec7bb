"""Runs inside a child process, and reports its failure."""

import faulthandler
import gc
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from actorlearner.errors import EnvFault, RunFailed, UsageError

# What a terminal or a scheduler sends to every process of a job. The parent decides what they mean.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
# The programs that a child starts inherit this variable, which holds the child's process id.
MARK = "STARTED_BY_ACTORLEARNER"


class UnexpectedError(RunFailed):
    """A child raised an exception that is none of ours. The message is its traceback."""


@dataclass(frozen=True)
class ExitStatus:
    """How a child ended, and the error that it reported, if any."""

    how: str
    error: UsageError | RunFailed | None = None
    exitcode: int | None = None

    def describe(self, who: str) -> str:
        """Returns a sentence that starts with `who`."""
        if self.error is None:
            return f"{who} {self.how}"
        if isinstance(self.error, UnexpectedError):
            return f"{who} raised:\n{self.error}"
        names_an_env = isinstance(self.error, EnvFault) and str(self.error).startswith("env ")
        return f"{who}{',' if names_an_env else ':'} {self.error}"


def error_of(work: Callable[..., object], *args: object) -> UsageError | RunFailed | None:
    """Calls `work`, and returns what it raised in a form that any process can unpickle."""
    try:
        work(*args)
    except (UsageError, RunFailed) as error:
        return next(kind for kind in (UsageError, EnvFault, RunFailed) if isinstance(error, kind))(str(error))
    except Exception:
        return UnexpectedError(traceback.format_exc().rstrip())
    return None


def seed_globals(seed: int | None) -> None:
    """Seeds the global generators, which envs may draw from. Forked children would all draw the same numbers."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed and seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(random.getrandbits(63))  # of every device, since a simulator may draw on its own


def survive_stop_signals() -> None:
    """Installs handlers that do nothing. SIG_IGN would be inherited by the programs that an env starts."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def main(status: Connection, connection: Connection, crashes: Connection) -> None:
    """Takes on the parent's surroundings, runs the function that it sends, and reports an error on `status`."""
    gc.freeze()  # or a collection would write to, and so copy, every page that is shared with the server
    survive_stop_signals()
    if error := error_of(_run, status, connection, crashes):
        with suppress(OSError):
            status.send(error)
        deadline = threading.Timer(2, os._exit, [1])  # an env's threads may never end
        deadline.daemon = True
        deadline.start()
        sys.exit(1)


def _run(status: Connection, connection: Connection, crashes: Connection) -> None:
    def detach() -> None:
        """Makes a process that an env has forked an ordinary one."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        status.close()
        connection.close()

    group, folder, sys.path[:], sys.argv[:], variables, work = connection.recv()
    if os.name == "posix":
        os.setpgid(0, group)
        os.register_at_fork(after_in_child=detach)
        faulthandler.enable(crashes.fileno(), all_threads=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables | {MARK: str(os.getpid())})
    target, args = pickle.loads(work)
    target(connection, *args)
