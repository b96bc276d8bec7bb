"""The arrays of one step. The parent sees every row, and a worker its own."""

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from actorlearner.envs.pool.columns import Columns, leaves

_CACHE_LINE = 64
_FLAG = Box(0, 1, (), np.bool_)  # type: ignore[arg-type]
_REWARD = Box(-np.inf, np.inf, (), np.float64)


@dataclass(frozen=True)
class Layout:
    observation_space: Space
    action_space: Space
    num_envs: int

    @property
    def size(self) -> int:
        """The bytes that a table of this layout needs."""
        spaces = (self.action_space, self.observation_space, self.observation_space, _REWARD, _FLAG, _FLAG, _FLAG)
        return sum(self.column_size(leaf.shape, leaf.dtype) for space in spaces for leaf in leaves(space))

    def column_size(self, shape: tuple[int, ...], dtype: np.dtype) -> int:
        return math.ceil(self.num_envs * math.prod(shape) * dtype.itemsize / _CACHE_LINE) * _CACHE_LINE


class Table:
    """Columns lie in `memory` where they can. The rest, or all if there is none, are packed for the pipe."""

    def __init__(self, layout: Layout, rows: range, memory: mmap.mmap | None) -> None:
        self._layout, self._rows, self._memory, self._offset = layout, rows, memory, 0
        self.actions = Columns("action", layout.action_space, rows, self._allocate)
        self.observations = Columns("observation", layout.observation_space, rows, self._allocate)
        self.final_observations = Columns("final observation", layout.observation_space, rows, self._allocate)
        self.rewards = Columns("reward", _REWARD, rows, self._allocate)
        self.terminated = Columns("terminated", _FLAG, rows, self._allocate)
        self.truncated = Columns("truncated", _FLAG, rows, self._allocate)
        self.has_final = self._allocate((), np.dtype(bool))

        results = (self.observations, self.rewards, self.terminated, self.truncated)
        self._piped_actions = self._unshared(self.actions.arrays)
        self._piped_results = self._unshared([self.has_final, *(array for part in results for array in part.arrays)])
        self._piped_finals = self._unshared(self.final_observations.arrays)

    def write_outcomes(self, rewards: Any, terminated: Any, truncated: Any) -> None:
        self.rewards.write(rewards)
        self.terminated.write(terminated)
        self.truncated.write(truncated)

    def ended(self) -> np.ndarray:
        return self.terminated.arrays[0] | self.truncated.arrays[0]

    def pack_actions(self, rows: slice) -> list[np.ndarray]:
        return [array[rows] for array in self._piped_actions]

    def unpack_actions(self, packed: list[np.ndarray]) -> None:
        for array, part in zip(self._piped_actions, packed, strict=True):
            array[:] = part

    def pack_results(self) -> list[np.ndarray]:
        return self._piped_results + [array[self.has_final] for array in self._piped_finals]

    def unpack_results(self, rows: slice, packed: list[np.ndarray]) -> None:
        parts = iter(packed)
        for array in self._piped_results:
            array[rows] = next(parts)
        for array in self._piped_finals:
            array[rows][self.has_final[rows]] = next(parts)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if self._memory is None or dtype.hasobject:
            return np.zeros((len(self._rows), *shape), dtype)
        column = np.ndarray((self._layout.num_envs, *shape), dtype, self._memory, self._offset)
        self._offset += self._layout.column_size(shape, dtype)
        return column[self._rows.start : self._rows.stop]

    def _unshared(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [array for array in arrays if self._memory is None or array.dtype.hasobject]
