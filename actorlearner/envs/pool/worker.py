"""A worker process makes its envs, and then answers the parent until the pipe closes."""

import mmap
import os
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import BinaryIO

import cloudpickle
import numpy as np
from numpy.typing import DTypeLike

from actorlearner import processes
from actorlearner.data.spaces.observations import Leaf
from actorlearner.envs.adapters.adapter import Adapter, Closers, EnvDescription, NoSuchAttribute, Options, Seeds
from actorlearner.envs.adapters.infos import Info, Infos
from actorlearner.envs.adapters.plain import PlainAdapter
from actorlearner.envs.adapters.step_arrays import Columns, StepArrays
from actorlearner.envs.make import EnvMaker, Registration
from actorlearner.envs.stalls import close_each
from actorlearner.errors import EnvFault, RunFailed, UsageError

OpenEnvs = Callable[[EnvMaker, int, Closers], Adapter]
PackInfos = Callable[[Infos, int], Info]
Reply = tuple[list[np.ndarray], Info]  # the arrays that are not shared, and the packed infos
_IN_TURN_SECONDS = 1.0  # for which envs close one by one on the thread that made them, as some need
_CACHE_LINE = 64
_CHUNK = 1 << 20


def serve(pipe: Connection) -> None:
    processes.seed_globals(None)
    worker = EnvWorker(pipe)
    try:
        while True:
            pipe.send_bytes(worker.answer(pipe.recv_bytes()))
    except (EOFError, OSError):
        pass  # the parent has closed the pipe, or is gone
    finally:
        hurry = threading.Timer(_IN_TURN_SECONDS, _close_at_once, [worker.closers])
        hurry.start()
        close_each(worker.closers)
        hurry.cancel()


def _close_at_once(closers: Closers) -> None:
    """Gives each env a thread, so that a slow one does not keep the others from closing before the worker is killed."""
    for _ in range(len(closers)):
        threading.Thread(target=close_each, args=(closers,), daemon=False).start()


class SharedArrays(StepArrays):
    """Shows `rows` of the arrays of `size` envs. Arrays of objects, or all if there is no `memory`, go by pipe."""

    def __init__(self, leaves: list[Leaf], actions: list[Leaf], size: int, rows: range, memory: mmap.mmap | None):
        self.nbytes = 0  # how much memory the arrays of all the envs need
        piped: list[np.ndarray] = []

        def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            offset = self.nbytes
            self.nbytes += -(-size * int(np.prod(shape)) * np.dtype(dtype).itemsize // _CACHE_LINE) * _CACHE_LINE
            if memory is None or np.dtype(dtype).hasobject:
                piped.append(np.zeros((len(rows), *shape), dtype))
                return piped[-1]
            return np.ndarray((size, *shape), dtype, memory, offset)[rows.start : rows.stop]

        self.actions = Columns("action", actions, allocate)
        count = len(piped)
        super().__init__(leaves, allocate)
        self.piped_actions = piped[:count]
        self.piped_results = piped[count:]


class EnvWorker:
    """Serves one adapter. Each public method is a command of the parent's."""

    adapter: Adapter
    arrays: SharedArrays

    def __init__(self, pipe: Connection) -> None:
        self.closers: Closers = []
        self._pipe = pipe

    def answer(self, request: bytes) -> bytes:
        """Returns the result and None, or None and the error for the parent to raise."""
        try:
            command, args = cloudpickle.loads(request)
            return cloudpickle.dumps((getattr(self, command)(*args), None))
        except Exception as error:
            if isinstance(error, EnvFault) and not str(error).startswith("env "):  # a whole batch is at fault
                error.args = (f"envs {self._rows[0]} to {self._rows[-1]}: {error}",)
            kind = next((k for k in (UsageError, EnvFault, NoSuchAttribute) if isinstance(error, k)), None)
            told = kind(str(error)) if kind else RunFailed(f"an env raised an error:\n\n{traceback.format_exc()}")
            return cloudpickle.dumps((None, told))

    def make(self, rows: range, maker: EnvMaker, _: Registration, opener: OpenEnvs, pack: PackInfos) -> EnvDescription:
        self._rows = rows
        self._pack_infos = pack
        self.adapter = opener(maker.starting_at(rows.start), len(rows), self.closers)
        if isinstance(self.adapter, PlainAdapter):
            for number, env in zip(rows[1:], self.adapter.envs[1:], strict=True):
                self.adapter.description.require_same_spaces(env, number)
        self.adapter.first_env = rows.start
        return self.adapter.description

    def attach(self, leaves: list[Leaf], actions: list[Leaf], size: int, shared: bool) -> None:
        memory = None
        if shared:
            descriptor = recv_handle(self._pipe)
            memory = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        self.adapter.arrays = self.arrays = SharedArrays(leaves, actions, size, self._rows, memory)

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None) -> Reply:
        if mask is None and seeds[0] is not None:
            processes.seed_globals(seeds[0] + 2**31)  # apart from the stream of an env that is given this seed
        return self._reply(self.adapter.reset(seeds, options, mask) if mask is None or mask.any() else {})

    def step(self, actions: list[np.ndarray]) -> Reply:
        unpack(self.arrays.piped_actions, slice(None), actions)
        self.adapter.send(self.arrays.actions.read(self.adapter.description.action_space))
        return self._reply(self.adapter.recv())

    def ask(self, question: str, rows: list[int], *args: object) -> object:
        return self.adapter.ask(question, rows, *args)

    def _reply(self, infos: Infos) -> Reply:
        return self.arrays.piped_results, self._pack_infos(infos, len(self._rows)) if any(infos) else {}


def unpack(arrays: list[np.ndarray], rows: slice, piped: list[np.ndarray]) -> None:
    """Stores the rows that have come by pipe."""
    for array, part in zip(arrays, piped, strict=True):
        array[rows] = part


def reserve(size: int) -> BinaryIO:
    """Returns a file of `size` bytes that has no name, so that the kernel frees it however its users end.

    Every page is claimed here, with an OSError if there is no room. One found missing on first use is a bus error.
    """
    # A memfd is not counted against a container's small /dev/shm.
    file = open(os.memfd_create("envs"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.writelines(bytes(min(_CHUNK, size - start)) for start in range(0, size, _CHUNK))
        file.flush()
    return file
