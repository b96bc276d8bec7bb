"""Starts, watches and ends a child process, from the parent's side."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler, send_handle

import cloudpickle
import psutil

from actorlearner.errors import RunFailed, UsageError
from actorlearner.processes.child import MARK, ExitStatus
from actorlearner.processes.server import SERVER_MARK, Server, kill_group, kill_marked

START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_AMPLE_FILES = 8192
_SERVE = "import sys; sys.path[:] = sys.argv[5:]; from actorlearner.processes.server import main; main(*sys.argv[1:5])"


@dataclass
class _Servers:
    """Holds this process's servers. A forked copy of the process starts with none."""

    lock: AbstractContextManager = field(default_factory=threading.RLock)
    by_module: dict[str, Connection] = field(default_factory=dict)
    leftovers: list[str] = field(default_factory=list)


_servers: defaultdict[int, _Servers] = defaultdict(_Servers)  # by process id
_interpreters: list[subprocess.Popen] = []  # kept, since Popen warns if it is dropped while it runs


class Child(ABC):
    """Work that runs in another process, on this machine or on a cluster."""

    pid: int | None = None  # if it is on this machine

    def is_pending(self) -> bool:
        """Returns whether a cluster has yet to find it a place."""
        return False

    @abstractmethod
    def wait(self, seconds: float | None = 0) -> ExitStatus | None:
        """Returns how it ended, or None if it still runs after `seconds`."""

    @abstractmethod
    def terminate(self) -> None:
        """Asks it to end."""

    @abstractmethod
    def kill(self) -> None:
        """Ends it at once, with every process that it has started."""


class Process(Child):
    """Runs `target(connection, *args)` in a child process, which ignores STOP_SIGNALS until it handles them itself.

    Both travel by cloudpickle, so they may be defined on the spot. The child comes from the server that has imported
    `module`. A `foreground` child stays in this process's group, where the terminal's Ctrl-C and Ctrl-Z reach it.
    """

    pid: int

    def __init__(
        self, target: Callable[..., object], *args: object, name: str, module: str = __name__, foreground: bool = False
    ) -> None:
        if (script := sys.modules["__main__"]).__name__ == "__mp_main__":  # as in a spawned worker of a sweep
            cloudpickle.register_pickle_by_value(script)
        work = cloudpickle.dumps((target, args))
        self.name = name
        self._exitcode: int | None = None
        self._dump = ""
        self._error = None
        self._status, their_status = multiprocessing.Pipe()
        self.connection, their_connection = multiprocessing.Pipe()
        self.sentinel = self._status.fileno()  # readable once the child has failed or ended
        try:
            with _servers[os.getpid()].lock, their_status, their_connection:
                server = preload(module)
                server.send(name)
                for theirs in (their_status, their_connection):
                    send_handle(server, theirs.fileno(), 0) if os.name == "posix" else server.send(theirs)
            self.pid = self._status.recv()
        except (EOFError, OSError) as error:
            raise RunFailed(f"{name} could not start ({error!r}). Memory or processes may have run out.") from None
        group = os.getpgrp() if foreground else 0
        with suppress(OSError):  # it has died already, which `wait` will tell
            self.connection.send((group, os.getcwd(), sys.path, sys.argv, dict(os.environ), work))

    def wait(self, seconds: float | None = 0) -> ExitStatus | None:
        while self._exitcode is None:
            try:
                if not self._status.poll(seconds):
                    return None
                message = self._status.recv()
            except (EOFError, OSError):  # the server was killed, and has taken its children with it
                kill_group(self.pid)
                kill_marked(self.pid)
                message = -9, ""
            if isinstance(message, tuple):
                self._exitcode, self._dump = message
            else:
                self._error = message
        if self._exitcode >= 0:
            return ExitStatus(f"exited with status {self._exitcode}.", self._error, self._exitcode)
        name = next((known.name for known in signal.Signals if known == -self._exitcode), "a signal")
        frames = [line for line in self._dump.splitlines() if line.startswith("  File ")][:3]
        return ExitStatus(
            "\n".join([f"was killed by {name}{', in:' if frames else '.'}", *frames]), self._error, self._exitcode
        )

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def _signal(self, number: int) -> None:
        if not self.wait():
            with suppress(OSError):
                os.kill(self.pid, number)


def end(children: Sequence[Child], seconds: float = 0) -> bool:
    """Gives the children `seconds` to end by themselves and kills the rest. Returns whether all ended in time."""
    deadline = time.monotonic() + seconds
    try:
        return all(child.wait(max(0, deadline - time.monotonic())) for child in children)
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait(5)


def reserve_files(children: int) -> None:
    """Raises the limit on open files as far as it may, and refuses one that is too low for so many children."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + 24 + 4 * children
    with suppress(ValueError, OSError):
        # Servers keep the limit that they start with, so this leaves room for later children too.
        wanted = max(needed, _AMPLE_FILES) if hard == resource.RLIM_INFINITY else min(max(needed, _AMPLE_FILES), hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise UsageError(
            f"this needs about {needed} open files, but `ulimit -n` allows {limit}. "
            f"Raise the limit, as with `ulimit -n {max(1024, 2 * needed)}`, or use fewer actors or env workers."
        )


def preload(module: str, pristine: bool = False) -> Connection:
    """Returns the connection to the server that has imported `module`. A new one imports it while the caller goes on.

    A `pristine` process has run no code of the user's. It imports the module itself and the server is a copy of it, so
    that torch is in memory only once.
    """
    servers = _servers[os.getpid()]
    with servers.lock:
        if module not in servers.by_module or servers.by_module[module].poll():  # it sends nothing, so it has died
            is_unused = "torch" not in sys.modules or os.environ.get(MARK) == str(os.getpid())  # as in a new child
            copy = pristine and START_METHOD == "fork" and is_unused and threading.active_count() == 1
            servers.by_module[module] = _fork_server(module) if copy else _spawn_server(module)
            servers.by_module[module].send(servers.leftovers)
        return servers.by_module[module]


@contextmanager
def removed_if_killed(*paths: str) -> Iterator[None]:
    """Has a server remove these files and folders if this process dies within the block."""
    servers = _servers[os.getpid()]

    def announce(change: Callable[[str], None]) -> None:
        with servers.lock:
            for path in paths:
                change(path)
            for module in list(servers.by_module) or [__name__]:
                preload(module).send(servers.leftovers)

    announce(servers.leftovers.append)
    try:
        yield
    finally:
        announce(servers.leftovers.remove)


def _fork_server(module: str) -> Connection:
    import_module(module)
    gc.freeze()
    ours, theirs = multiprocessing.Pipe()
    server = Server(theirs, os.getpid(), START_METHOD)
    if not os.fork():
        try:
            os.setpgid(0, 0)  # so that it survives a signal that kills the parent's whole group
            ours.close()
            server.serve(module)
        finally:
            os._exit(0)
    theirs.close()
    return ours


def _spawn_server(module: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    arguments = [module, str(os.getpid()), START_METHOD, str(theirs.fileno()), *map(os.path.abspath, sys.path)]
    start = partial(subprocess.Popen, [sys.executable, "-c", _SERVE, *arguments], env=os.environ | {MARK: SERVER_MARK})
    with theirs:
        if sys.platform == "win32":
            _interpreters.append(
                start(stdin=subprocess.PIPE, bufsize=0, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)
            )
            _interpreters[-1].stdin.write(ForkingPickler.dumps(theirs))
        else:
            _interpreters.append(start(stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0))
    return ours
