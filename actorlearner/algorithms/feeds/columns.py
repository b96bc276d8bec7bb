"""Stores the observations of the replay buffer, one leaf in each column."""

import math

import numpy as np

from actorlearner.data import frames
from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces.observations import Leaf


class Column:
    """Stores a leaf as it is."""

    def __init__(self, leaf: Leaf, capacity: int) -> None:
        self.leaf = leaf
        self.arrays = {"values": np.zeros((capacity, *leaf.shape), leaf.dtype)}

    def write(self, rollout: Rollout, kept: np.ndarray, places: np.ndarray, final_places: np.ndarray) -> None:
        """Stores at `places` the observations that are `kept`, [T + 1, B], and all the final ones."""
        self.arrays["values"][places] = rollout.obs[self.leaf.key][kept]
        self.arrays["values"][final_places] = rollout.final_obs[self.leaf.key]

    def read(self, places: np.ndarray) -> np.ndarray:
        return self.arrays["values"].take(places, 0)


class StackedColumn(Column):
    """Stores a frame stack, with each frame once, in a ring of its own."""

    def __init__(self, leaf: Leaf, capacity: int, rows_at_once: int) -> None:
        self.leaf = leaf
        # It has a frame for each row, and some for the whole stacks with which episodes start.
        count = max(capacity + capacity // 20, 2 * rows_at_once * leaf.frames)
        self.arrays = {
            "pool": np.zeros((count, math.prod(leaf.shape) // leaf.frames), leaf.dtype),
            "numbers": np.zeros((capacity, leaf.frames), np.int64),
            "written": np.zeros((), np.int64),
        }
        self._last = np.zeros((0, leaf.frames), np.int64)  # the numbers of each slot's newest stack

    def write(self, rollout: Rollout, kept: np.ndarray, places: np.ndarray, final_places: np.ndarray) -> None:
        pool = self.arrays["pool"]
        written = self.arrays["written"]
        count = self.leaf.frames
        slots = rollout.slots
        if (missing := slots.max() + 1 - len(self._last)) > 0:
            self._last = np.pad(self._last, ((0, missing), (0, 0)))
        planes = frames.planes(rollout.obs[self.leaf.key], count, 2)
        last = self._last[slots]
        moved = frames.continues(planes)
        recent = (last[:, 0] >= written - len(pool) // 4) & (last[:, -1] < written)
        moved[0] = recent & (pool[last % len(pool)] == planes[0]).all(axis=(1, 2))
        new, numbers = frames.number(moved, count, last, int(written))
        finals = frames.planes(rollout.final_obs[self.leaf.key], count, 1).reshape(-1, pool.shape[1])
        added = np.concatenate([planes[new], finals])
        serials = written + np.arange(len(added))
        pool[serials % len(pool)] = added
        self.arrays["numbers"][places] = numbers[kept]
        self.arrays["numbers"][final_places] = serials[new.sum() :].reshape(-1, count)
        self._last[slots] = numbers[-1]
        written += len(added)

    def read(self, places: np.ndarray) -> np.ndarray:
        pool = self.arrays["pool"]
        return frames.restack(pool, self.arrays["numbers"][places] % len(pool), self.leaf.shape)

    def lost(self, places: np.ndarray) -> np.ndarray:
        """Says which rows have had a frame overwritten. That happens first where episodes are short."""
        return self.arrays["numbers"][places, 0] < self.arrays["written"] - len(self.arrays["pool"])
