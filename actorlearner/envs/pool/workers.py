"""The parent's side of the worker processes: requests out, replies in, and never a wait for the dead."""

import multiprocessing
import os
import select
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import send_handle
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
from gymnasium.error import ClosedEnvironmentError

from actorlearner import processes
from actorlearner.envs.pool import ending, worker
from actorlearner.errors import RunFailed, UsageError


class Workers:
    def __init__(self, count: int) -> None:
        if not hasattr(select, "poll"):
            raise UsageError(
                "env worker processes need Linux or macOS. Use --env-backend sync, or Gymnasium's AsyncVectorEnv."
            )
        self.processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._owing: set[int] = set()
        self._replies: dict[int, Any] = {}
        self._broken: str | None = None
        self._poller = select.poll()
        self._sources: dict[int, tuple[int, bool]] = {}
        # Unlike atexit, this runs before multiprocessing waits for its children, and in child processes too.
        self._finalizer = Finalize(self, _stop, (self._pipes, self.processes), exitpriority=10)
        processes.preload(worker.__name__)
        for index in range(count):
            self._start(index)

    def _start(self, index: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        self._pipes.append(ours)
        with theirs:
            process = processes.start(worker.serve, os.getpid(), name=f"env-worker-{index}", handles=(theirs,))
        self.processes.append(process)
        # The sentinel as well, because a dead worker's own children may hold its pipe open.
        for descriptor, is_pipe in ((ours.fileno(), True), (process.sentinel, False)):
            self._poller.register(descriptor, select.POLLIN)
            self._sources[descriptor] = index, is_pipe

    def send(self, command: str, arguments: Mapping[int, tuple[Any, ...]], descriptor: int | None = None) -> None:
        """Sends a command to the workers that have `arguments`, and a file descriptor after it."""
        self.settle()
        requests = {index: cloudpickle.dumps((command, args)) for index, args in arguments.items()}
        for index, request in requests.items():
            self._broken = _INTERRUPTED
            try:
                self._pipes[index].send_bytes(request)
                if descriptor is not None:
                    send_handle(self._pipes[index], descriptor, self.processes[index].pid)
            except OSError:
                raise self._died(index) from None
            self._owing.add(index)
            self._broken = None

    def receive(self, timeout: float | None = None) -> list[Any]:
        """The replies to the last command, in order of worker. The first error is raised without waiting for more."""
        self._require_usable()
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._owing:
            index, message = self._next_message(deadline)
            self._replies[index], error = cloudpickle.loads(message)
            if error:
                raise RunFailed(f"env worker {index}: {error}") if type(error) is RunFailed else error
        return [self._replies[index] for index in sorted(self._replies)]

    def settle(self) -> None:
        """Waits for the replies that an error or an interrupt left unread, and drops them."""
        self._require_usable()
        while self._owing:
            self._next_message(None)
        self._replies = {}

    def close(self, timeout: float | None = None) -> None:
        if self._finalizer.still_active():
            self._finalizer.cancel()
            _stop(self._pipes, self.processes, timeout)

    def _next_message(self, deadline: float | None) -> tuple[int, bytes]:
        ready = self._poller.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000)
        if not ready:
            raise multiprocessing.TimeoutError(f"env workers {sorted(self._owing)} have not answered yet.")
        index, is_pipe = self._sources[ready[0][0]]
        if not is_pipe:
            raise self._died(index)
        self._broken = _INTERRUPTED
        try:
            message = self._pipes[index].recv_bytes()
        except (EOFError, OSError):
            raise self._died(index) from None
        self._owing.discard(index)
        self._broken = None
        return index, message

    def _died(self, index: int) -> RunFailed:
        process = self.processes[index]
        process.join(1)
        code = process.exitcode
        how = f"was killed by signal {-code}" if code and code < 0 else f"ended with exit code {code}"
        self._broken = (
            f"env worker {index} (pid {process.pid}) died: it {how}. An env may have crashed or run out of memory. "
            "Close this vector env and make a new one."
        )
        return RunFailed(self._broken)

    def _require_usable(self) -> None:
        if not self._finalizer.still_active():
            raise ClosedEnvironmentError("this vector env is closed. Make a new one.")
        if self._broken:
            raise RunFailed(self._broken)


_INTERRUPTED = "an interrupt cut a message to or from an env worker in half. Close this vector env and make a new one."


def _stop(pipes: list[Connection], workers: list[BaseProcess], timeout: float | None = None) -> None:
    """Hangs up, which workers notice whatever was half said, and kills those that outstay the deadline."""
    try:
        for pipe in pipes:
            # Closing alone would go unnoticed while a forked copy of this process holds the pipe too.
            with suppress(OSError), pipe, socket.socket(fileno=os.dup(pipe.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + (ending.DEADLINE_SECONDS if timeout is None else timeout)
        for process in workers:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in workers:
            if process.pid and process.is_alive():
                ending.kill_tree(process.pid)
        for process in workers:
            process.join(1)
