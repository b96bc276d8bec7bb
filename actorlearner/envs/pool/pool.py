"""The worker pool is an adapter whose envs live in other processes."""

import math
import mmap
import os
import select
import socket
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import TimeoutError
from multiprocessing.reduction import send_handle
from numbers import Integral
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded

from actorlearner import processes
from actorlearner.data.spaces.observations import Leaf
from actorlearner.envs.adapters.adapter import Adapter, Options, Seeds
from actorlearner.envs.adapters.infos import Info, batched, joined
from actorlearner.envs.adapters.step_arrays import all_leaves, split_rows
from actorlearner.envs.make import EnvMaker, Registration
from actorlearner.envs.pool.worker import OpenEnvs, PackInfos, SharedArrays, reserve, serve, unpack
from actorlearner.envs.suites import maker_of
from actorlearner.errors import EnvFault, RunFailed, UsageError
from actorlearner.processes.liveness import LOOK_SECONDS, Silence
from actorlearner.processes.server import GRACE_SECONDS

EnvSource = str | Callable[..., object] | EnvMaker
_INTERRUPTED = "an interrupt cut a message to or from an env worker in half. Close this vector env and make a new one."


class WorkerPool(Adapter):
    """Has each worker call `open_envs` for its envs, and `pack_infos` on their infos.

    `join_infos` makes one info of all the workers' packed ones. By default that is in Gymnasium's form.
    """

    arrays: SharedArrays

    def __init__(
        self,
        env: EnvSource,
        num_workers: int,
        envs_per_worker: int,
        open_envs: OpenEnvs,
        pack_infos: PackInfos = batched,
        join_infos: Callable[[list[Info], int], Info] = joined,
    ) -> None:
        for name, count in (("num_workers", num_workers), ("envs_per_worker", envs_per_worker)):
            if not isinstance(count, Integral) or count < 1:
                raise UsageError(f"{name} is {count!r}. Give a whole number of 1 or more.")
        if not isinstance(env, str | EnvMaker) and not callable(env):
            raise UsageError(
                f"env is a {type(env).__name__}, but each worker must make its own. "
                "Give a Gymnasium id, an import path, or a function that returns an env."
            )
        maker = env if isinstance(env, EnvMaker) else maker_of(env)
        maker.is_vectorised()  # a wrong name fails here, before any process starts
        recipe = maker, Registration(maker.env), open_envs, pack_infos
        size = int(num_workers * envs_per_worker)
        self._join_infos = join_infos
        self._envs_per_worker = int(envs_per_worker)
        self._slices = [slice(first, first + envs_per_worker) for first in range(0, size, envs_per_worker)]
        self._stepping = False
        self._needs_reset = True
        self.workers = Workers(num_workers)
        try:
            self._tell_each("make", [(range(size)[rows], *recipe) for rows in self._slices])
            descriptions = self.workers.receive()
            for rows, other in zip(self._slices, descriptions, strict=True):
                descriptions[0].require_same_spaces(other, rows.start)
            super().__init__(size, descriptions[0])
        except BaseException:
            self.close()
            raise

    def allocate(self, leaves: list[Leaf]) -> None:
        layout = leaves, all_leaves(self.description.action_space), self.size
        nbytes = SharedArrays(*layout, range(0), None).nbytes
        descriptor: int | None
        with ExitStack() as opened:
            try:
                descriptor = opened.enter_context(reserve(nbytes)).fileno()
                memory = mmap.mmap(descriptor, nbytes)
            except OSError as error:
                descriptor = memory = None
                warnings.warn(
                    f"could not reserve {nbytes / 1e6:.1f} MB of shared memory ({error}), so the env workers "
                    "use pipes, which are slower. Free some memory or use fewer envs.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            self._tell_each("attach", [(*layout, memory is not None)] * len(self._slices), descriptor)
            self.workers.receive()
        self.arrays = SharedArrays(*layout, range(self.size), memory)

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> Info:
        """Resets the envs in `mask`, or all of them. A step under way is dropped."""
        self._require_one_each(seeds, "seeds", self.size)
        self._require_one_each(options, "options", self.size)
        if mask is not None and self._needs_reset:
            raise ResetNeeded("a `reset_mask` needs running envs. Reset all of them first.")
        self._stepping = False
        self._needs_reset = True
        self._tell_each("reset", [(seeds[s], options[s], None if mask is None else mask[s]) for s in self._slices])
        return self._results(None)

    def send(self, actions: object) -> None:
        self._require_idle("step")
        self.workers.settle()
        if self._needs_reset:
            raise ResetNeeded("the envs have not been reset since they were made, or since an error. Call reset().")
        try:
            self.arrays.actions.write(actions)
        except EnvFault as error:
            raise UsageError(str(error)) from None
        self._needs_reset = True  # until every worker has finished this step
        self._tell_each("step", [([array[rows] for array in self.arrays.piped_actions],) for rows in self._slices])
        self._stepping = True

    def recv(self, timeout: float | None = None) -> Info:
        if not self._stepping:
            self.workers.settle()
            raise NoAsyncCallError("no step is under way. Call step_async first.", "step")
        try:
            infos = self._results(timeout)
        except Exception as error:
            self._stepping = isinstance(error, TimeoutError)
            raise
        self._stepping = False
        return infos

    def observations(self) -> Any:
        """Returns a copy of the observations, nested like their space."""
        return self.arrays.observations.read(self.description.observation_space)

    def final_observations(self) -> Iterator[tuple[int, object]]:
        """Returns the number of each env that has a final observation, with a copy of it."""
        space, rows = self.description.observation_space, np.flatnonzero(self.arrays.has_final)
        finals = split_rows(space, self.arrays.final_observations.read(space, rows), len(rows)) if len(rows) else ()
        return zip(rows.tolist(), finals, strict=True)

    def ask(
        self, question: str, rows: list[int] | None, *args: object, each: Sequence[object] | None = None
    ) -> list[Any]:
        """Passes a question on to the workers. `each` is a last argument with one value for each of `rows`."""
        self._require_idle(question)
        if rows and not -self.size <= min(rows) <= max(rows) < self.size:
            raise IndexError(f"indices {rows} reach beyond the {self.size} envs.")
        envs = range(self.size) if rows is None else [row % self.size for row in rows]
        if each is not None:
            self._require_one_each(each, f"values of {args[0]!r}", len(envs))
        places: dict[int, list[int]] = {}  # where each worker's envs stand in `envs`
        for place, env in enumerate(envs):
            places.setdefault(env // self._envs_per_worker, []).append(place)
        requests = {}
        for worker, own in places.items():
            values = () if each is None else ([each[place] for place in own],)
            requests[worker] = (question, [envs[place] % self._envs_per_worker for place in own], *args, *values)
        self.workers.send("ask", requests)
        answers: dict[int, object] = {}
        for worker, reply in zip(sorted(places), self.workers.receive(), strict=True):
            answers |= dict(zip(places[worker], () if reply is None else reply, strict=False))
        return [answers.get(place) for place in range(len(envs))]

    def close(self, timeout: float | None = None) -> None:
        self._stepping = False
        try:
            self.workers.close(timeout)
        finally:
            vars(self).pop("arrays", None)  # unmaps the shared memory

    def _tell_each(self, command: str, arguments: Sequence[tuple[object, ...]], descriptor: int | None = None) -> None:
        self.workers.send(command, dict(enumerate(arguments)), descriptor)

    def _results(self, timeout: float | None) -> Info:
        replies = self.workers.receive(timeout)
        for rows, (piped, _) in zip(self._slices, replies, strict=True):
            unpack(self.arrays.piped_results, rows, piped)
        self._needs_reset = False
        return self._join_infos([infos for _, infos in replies], self._envs_per_worker)

    def _require_one_each(self, values: Sequence[object], name: str, count: int) -> None:
        if len(values) != count:
            raise UsageError(f"there are {len(values)} {name} for {count} envs. Give one for each.")

    def _require_idle(self, wanted: str) -> None:
        if self._stepping:
            raise AlreadyPendingCallError(f"cannot {wanted} while a step is under way. Call step_wait first.", "step")


class Workers:
    """Sends commands to the worker processes and takes their replies, without ever waiting for a dead one."""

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
            process = processes.Process(serve, name=f"env-worker-{index}", module=serve.__module__)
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
                raise TimeoutError(f"env workers {sorted(self._owing)} have not answered yet.")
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


def _stop(workers: list[processes.Process], owner: int, timeout: float | None = None) -> None:
    """Hangs up, which workers notice whatever was half said, and kills those that outstay the deadline."""
    if os.getpid() != owner:  # a forked copy of the owner is ending
        return
    for pipe in (process.connection for process in workers):
        # Closing alone would go unnoticed while a forked copy of this process holds the pipe too.
        with suppress(OSError), pipe, socket.socket(fileno=os.dup(pipe.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)
    processes.end(workers, GRACE_SECONDS if timeout is None else timeout)
