"""Keeps the arrays of a step and its actions in memory that the parent and its workers share."""

import mmap
import os
import tempfile
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.data.spaces.observations import Leaf
from actorlearner.envs.adapters.step_arrays import Columns, StepArrays

_CACHE_LINE = 64
_CHUNK = 1 << 20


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
