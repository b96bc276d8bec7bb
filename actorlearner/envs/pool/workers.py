"""Sends commands to the env worker processes and takes their replies, without ever waiting for a dead one."""

import math
import multiprocessing
import os
import select
import socket
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.reduction import send_handle
from typing import Any

import cloudpickle
from gymnasium.error import ClosedEnvironmentError

from actorlearner import processes
from actorlearner.envs.pool import worker
from actorlearner.errors import RunFailed, UsageError
from actorlearner.processes.liveness import LOOK_SECONDS, Silence
from actorlearner.processes.server import GRACE_SECONDS


class Workers:
    def __init__(self, count: int) -> None:
        if not hasattr(select, "poll"):
            raise UsageError(
                "env worker processes need Linux or macOS. Use --env-backend sync, or Gymnasium's AsyncVectorEnv."
            )
        processes.reserve_files(count)
        self.processes: list[processes.Process] = []
        self._owing: set[int] = set()
        self._replies: dict[int, object] = {}
        self._broken: str | None = None
        self._poller = select.poll()
        self._sources: dict[int, tuple[int, bool]] = {}
        self._finalizer = weakref.finalize(self, _stop, self.processes, os.getpid())
        for index in range(count):
            process = processes.Process(worker.serve, name=f"env-worker-{index}", module=worker.__name__)
            self.processes.append(process)
            for descriptor, is_pipe in ((process.connection.fileno(), True), (process.sentinel, False)):
                self._poller.register(descriptor, select.POLLIN)
                self._sources[descriptor] = index, is_pipe

    def send(self, command: str, arguments: Mapping[int, tuple[object, ...]], descriptor: int | None = None) -> None:
        """Sends a command to the workers that have `arguments`, and a file descriptor after it."""
        self.settle()
        requests = {index: cloudpickle.dumps((command, args)) for index, args in arguments.items()}
        for index, request in requests.items():
            self._broken = _INTERRUPTED
            try:
                self.processes[index].connection.send_bytes(request)
                if descriptor is not None:
                    send_handle(self.processes[index].connection, descriptor, self.processes[index].pid)
            except OSError:
                raise self._died(index) from None
            self._owing.add(index)
            self._broken = None

    def receive(self, timeout: float | None = None) -> list[Any]:
        """Returns the replies to the last command, in order of worker. It raises the first error without waiting."""
        self._require_usable()
        waited = Silence()
        while self._owing:
            index, message = self._next_message(waited, math.inf if timeout is None else timeout)
            self._replies[index], error = cloudpickle.loads(message)
            if error:
                raise RunFailed(f"env worker {index}: {error}") if type(error) is RunFailed else error
        return [self._replies[index] for index in sorted(self._replies)]

    def settle(self) -> None:
        """Waits for the replies that an error or an interrupt left unread, and drops them."""
        self._require_usable()
        while self._owing:
            self._next_message(Silence(), math.inf)
        self._replies = {}

    def close(self, timeout: float | None = None) -> None:
        if self._finalizer.detach():
            _stop(self.processes, os.getpid(), timeout)

    def _next_message(self, waited: Silence, timeout: float) -> tuple[int, bytes]:
        while not (ready := self._poller.poll(1000 * max(0, min(timeout, LOOK_SECONDS)))):
            if waited.seconds() >= timeout:
                raise multiprocessing.TimeoutError(f"env workers {sorted(self._owing)} have not answered yet.")
        index, is_pipe = self._sources[ready[0][0]]
        if not is_pipe:
            raise self._died(index)
        self._broken = _INTERRUPTED
        try:
            message = self.processes[index].connection.recv_bytes()
        except (EOFError, OSError):
            raise self._died(index) from None
        self._owing.discard(index)
        self._broken = None
        return index, message

    def _died(self, index: int) -> RunFailed:
        process = self.processes[index]
        status = process.wait(1) or processes.ExitStatus("has closed its pipe.")
        self._broken = (
            f"{status.describe(f'env worker {index} (pid {process.pid})')}\n"
            "An env may have crashed or run out of memory. Close this vector env and make a new one."
        )
        return RunFailed(self._broken)

    def _require_usable(self) -> None:
        if not self._finalizer.alive:
            raise ClosedEnvironmentError("this vector env is closed. Make a new one.")
        if self._broken:
            raise RunFailed(self._broken)


_INTERRUPTED = "an interrupt cut a message to or from an env worker in half. Close this vector env and make a new one."


def _stop(workers: list[processes.Process], owner: int, timeout: float | None = None) -> None:
    """Hangs up, which workers notice whatever was half said, and kills those that outstay the deadline."""
    if os.getpid() != owner:  # a forked copy of the owner is ending
        return
    for pipe in (process.connection for process in workers):
        # Closing alone would go unnoticed while a forked copy of this process holds the pipe too.
        with suppress(OSError), pipe, socket.socket(fileno=os.dup(pipe.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)
    processes.end(workers, GRACE_SECONDS if timeout is None else timeout)
