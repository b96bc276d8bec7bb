"""Runs the process server, which starts the children of one parent process and clears up after them.

It forks them on Linux, so that they share the modules that it has imported, and spawns them elsewhere. Its main module
is never the user's script, so that needs no `__main__` guard. It outlives even a parent that is killed.
"""

import ctypes
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import psutil

from actorlearner.processes import child

GRACE_SECONDS = 4.0  # for children to end by themselves once their parent has gone
SERVER_MARK = "server"
_SET_PARENT_DEATH_SIGNAL = 1  # these two are from linux/prctl.h
_SET_CHILD_SUBREAPER = 36


class Running(NamedTuple):
    process: BaseProcess
    status: Connection  # to the parent, which is sent the process id, and later the exit code and any crash dump
    crashes: Connection


class Server:
    def __init__(self, requests: Connection, parent: int, method: str) -> None:
        self._requests = requests
        self._parent = parent
        self._forks = method == "fork"
        self._context: Any = multiprocessing.get_context(method)
        self._running: dict[int, Running] = {}
        self._leftovers: list[str] = []

    def serve(self, module: str) -> None:
        """Imports `module` and starts children on request. Once the parent has gone, it ends them."""
        child.survive_stop_signals()  # a scheduler signals every process of a job
        import_module(module)
        if self._forks:  # orphans then become its children, where they would have become init's
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it, as the parent may, discards exit codes
        with suppress(EOFError, OSError):
            # A forked copy of the parent may hold the connection open.
            while os.name != "posix" or os.getppid() == self._parent or self._requests.poll():
                if self._watch(self._requests):
                    self._answer(self._requests.recv())
        for running in self._running.values():
            running.process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS
        while self._running:
            if time.monotonic() > deadline:
                for running in self._running.values():
                    running.process.kill()
            self._watch()
        for path in self._leftovers:
            shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                os.unlink(path)

    def _answer(self, request: str | list[str]) -> None:
        """Takes a list as the paths to remove if the parent dies, and a string as the name of a child to start."""
        if isinstance(request, list):
            self._leftovers = request
            return
        status, connection = self._receive_connection(), self._receive_connection()
        crashes, theirs = multiprocessing.Pipe(duplex=False)
        target = self._forked if self._forks else child.main
        process = self._context.Process(target=target, args=(status, connection, theirs), name=request)
        with connection, theirs, suppress(OSError):  # if it cannot start, the parent sees `status` close
            process.start()
            self._running[process.pid] = Running(process, status, crashes)
            status.send(process.pid)

    def _receive_connection(self) -> Connection:
        return Connection(recv_handle(self._requests)) if os.name == "posix" else self._requests.recv()

    def _forked(self, *connections: Connection) -> None:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        self._requests.close()
        for running in self._running.values():
            running.status.close()
            running.crashes.close()
        child.main(*connections)

    def _watch(self, *connections: Connection) -> bool:
        """Waits a moment, reports the children that have ended, and returns whether a connection is readable."""
        # The timeout is needed too, since a process that a child has forked holds the child's sentinel open.
        ready = wait([*connections, *(running.process.sentinel for running in self._running.values())], 0.2)
        for pid, (process, status, crashes) in list(self._running.items()):
            if process.exitcode is None:
                continue
            del self._running[pid]
            kill_group(pid)
            while self._forks and self._kill_orphans():
                pass
            with status, crashes, suppress(OSError):
                dump = os.read(crashes.fileno(), 2**16) if os.name == "posix" and crashes.poll() else b""
                status.send((process.exitcode, dump.decode(errors="replace")))
        with suppress(ChildProcessError):
            while self._forks and (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if dead.si_pid in self._running:
                    break
                os.waitpid(dead.si_pid, 0)
        return any(connection in ready for connection in connections)

    def _kill_orphans(self) -> bool:
        """Kills the adopted processes that came from a child that has ended, and returns whether there were any.

        One that has lost its mark may be the daemon of any child, and lives as long as they do. A child's own server
        is left to end by itself.
        """
        spared = {SERVER_MARK, *map(str, self._running), *([None] if self._running else [])}
        killed = False
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                if process.pid not in self._running and process.environ().get(child.MARK) not in spared:
                    process.kill()
                    process.wait(1)
                    killed = True
        return killed


def main(module: str, parent: str, method: str, descriptor: str) -> None:
    """Runs a server in a new interpreter."""
    requests = Connection(int(descriptor)) if os.name == "posix" else pickle.load(sys.stdin.buffer)
    Server(requests, int(parent), method).serve(module)
    os._exit(0)  # at once, since it holds the parent's output open


def kill_group(pid: int) -> None:
    """Kills the process group that a child leads, which holds the programs that its envs have started."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def kill_marked(pid: int) -> None:
    """Kills the programs that a child has started, wherever they are. It stands in for a server that was killed."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(child.MARK) == str(pid):
                process.kill()
