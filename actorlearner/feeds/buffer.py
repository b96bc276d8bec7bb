"""The replay buffer: a ring of rows, each an observation and the step that was taken from it.

A row is known by its serial number, which is never used again; its place is that number modulo the capacity.
Successors are always younger than their predecessors, so a row that is still there has its successors too.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from actorlearner import frames
from actorlearner.feeds.sum_tree import SumTree
from actorlearner.rollout import Rollout, RolloutSpec
from actorlearner.spaces.observations import Leaf


def rows_for(transitions: int, length: int) -> int:
    """Counts the rows that transitions need. A rollout's last observation has one too."""
    return transitions * (length + 1) // length


def frames_for(transitions: int) -> int:
    """Counts a frame for each step, and some for the whole stacks with which episodes start."""
    return transitions + transitions // 20


class Column:
    """Stores one leaf of the observations."""

    def __init__(self, leaf: Leaf, capacity: int) -> None:
        self.leaf = leaf
        self.arrays = {"values": np.zeros((capacity, *leaf.shape), leaf.dtype)}

    def write(self, places: np.ndarray, obs: np.ndarray, final: np.ndarray, slots: np.ndarray) -> None:
        self.arrays["values"][places] = np.concatenate([obs.reshape(-1, *self.leaf.shape), final])

    def read(self, places: np.ndarray) -> np.ndarray:
        return self.arrays["values"][places]

    def lost(self, places: np.ndarray) -> np.ndarray | bool:
        return False


class StackedColumn(Column):
    """Stores a frame stack, with each frame once, in a ring of its own."""

    def __init__(self, leaf: Leaf, capacity: int, pool: int) -> None:
        self.leaf = leaf
        size = int(np.prod(leaf.shape)) // leaf.frames
        self.arrays = {
            "pool": np.zeros((pool, size), leaf.dtype),
            "numbers": np.zeros((capacity, leaf.frames), np.int64),
            "written": np.zeros((), np.int64),
        }
        self._last = np.zeros((0, leaf.frames), np.int64)  # the numbers of each slot's newest stack

    def write(self, places: np.ndarray, obs: np.ndarray, final: np.ndarray, slots: np.ndarray) -> None:
        pool, written, count = self.arrays["pool"], self.arrays["written"], self.leaf.frames
        if (missing := slots.max() + 1 - len(self._last)) > 0:
            self._last = np.pad(self._last, ((0, missing), (0, 0)))
        planes, last = frames.planes(obs, count, 2), self._last[slots]
        moved = frames.continues(planes)
        recent = (last[:, 0] >= written - len(pool) // 4) & (last[:, -1] < written)
        moved[0] = recent & (pool[last % len(pool)] == planes[0]).all(axis=(1, 2))
        new, numbers = frames.number(moved, count, last, int(written))
        added = np.concatenate([planes[new], frames.planes(final, count, 1).reshape(-1, pool.shape[1])])
        serials = written + np.arange(len(added))
        pool[serials % len(pool)] = added
        self.arrays["numbers"][places] = np.concatenate([numbers.ravel(), serials[new.sum() :]]).reshape(-1, count)
        self._last[slots] = numbers[-1]
        written += len(added)

    def read(self, places: np.ndarray) -> np.ndarray:
        pool = self.arrays["pool"]
        return frames.restack(pool, self.arrays["numbers"][places] % len(pool), self.leaf.shape)

    def lost(self, places: np.ndarray) -> np.ndarray | bool:
        """Says which rows have had a frame overwritten. That happens first where episodes are short."""
        return self.arrays["numbers"][places, 0] < self.arrays["written"] - len(self.arrays["pool"])


class Buffer:
    def __init__(self, spec: RolloutSpec, transitions: int) -> None:
        """Takes the `spec` of the batches that will be added."""
        self.capacity = capacity = rows_for(transitions, spec.length)
        self.tree = SumTree(capacity)
        pool, rows = frames_for(transitions), (spec.length + 1) * spec.width
        self.columns = {
            leaf.key: StackedColumn(leaf, capacity, max(pool, 2 * rows * leaf.frames))
            if leaf.frames > 1
            else Column(leaf, capacity)
            for leaf in spec.leaves
        }
        self._replayed = [each for each in spec.arrays if each.replayed]
        self.steps = {each.name: np.zeros((capacity, *each.shape), each.dtype) for each in self._replayed}
        self.successor = np.zeros(capacity, np.int64)  # the place of the next observation
        self.goes_on = np.zeros(capacity, bool)  # whether the successor is a transition of the same episode
        self.serials = np.full(capacity, -1)
        self.written = 0
        self.transitions = 0

    def add(self, rollout: Rollout, priority: float) -> None:
        (length, width), finals = rollout.valid.shape, len(rollout.final_index)
        serials = self.written + np.arange((length + 1) * width + finals)
        places = serials % self.capacity
        steps = places[: length * width]
        successor = places[width : (length + 1) * width].reshape(length, width).copy()
        successor[tuple(rollout.final_index.T)] = places[(length + 1) * width :]
        goes_on = ~rollout.resets
        goes_on[:-1] &= rollout.valid[1:]
        goes_on[-1] = False
        for key, column in self.columns.items():
            column.write(places, rollout.obs[key], rollout.final_obs[key], rollout.slots)
        for each in self._replayed:
            self.steps[each.name][steps] = each.of(rollout).reshape(len(steps), *each.shape)
        self.successor[steps] = successor.ravel()
        self.goes_on[steps] = goes_on.ravel()
        self.serials[places] = serials
        self.written += len(serials)
        self._weigh(places, np.pad(rollout.valid.ravel() * priority, (0, width + finals)))

    def sample(self, shape: tuple[int, int], rng: np.random.Generator, by_priority: bool) -> np.ndarray:
        """Draws the places of [minibatches, N] transitions."""
        while True:
            if by_priority:
                shares = (np.arange(shape[1]) + rng.random(shape)) / shape[1]
                places = self.tree.find(shares.ravel()).reshape(shape)
            else:
                places = self._uniform(shape[0] * shape[1], rng).reshape(shape)
            if not np.any([np.any(column.lost(places)) for column in self.columns.values()]):
                return places
            everywhere = np.arange(self.capacity)
            for column in self.columns.values():
                self._weigh(
                    everywhere[np.flatnonzero(column.lost(everywhere) & (self.tree.weights[everywhere] > 0))], 0.0
                )

    def _uniform(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws rows and keeps those that are transitions, which is many times faster than the sum tree."""
        filled, places = min(self.written, self.capacity), np.zeros(0, np.int64)
        while len(places) < count:
            drawn = rng.integers(filled, size=min(count * filled // self.transitions + 64, 16 * count))
            places = np.concatenate([places, drawn[self.tree.weights[drawn] > 0]])
        return places[:count]

    def window(self, places: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places of up to `steps` transitions in a row, [steps, N], and how many each window has, [N].

        A window that is cut short, by its episode's or its rollout's end, repeats its last transition.
        """
        rows, lengths = [places], np.ones(len(places), int)
        for _ in range(steps - 1):
            goes_on = self.goes_on[rows[-1]]
            rows.append(np.where(goes_on, self.successor[rows[-1]], rows[-1]))
            lengths += goes_on
        return np.stack(rows), lengths

    def observations(self, places: np.ndarray) -> dict[str, np.ndarray]:
        return {key: column.read(places) for key, column in self.columns.items()}

    def prioritise(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        """Sets priorities, except of rows that have been overwritten since they were sampled."""
        places = serials % self.capacity
        still = (self.serials[places] == serials) & (self.tree.weights[places] > 0)
        self.tree.set(places[still], priorities[still])

    def _weigh(self, places: np.ndarray, weights: Any) -> None:
        before = np.count_nonzero(self.tree.weights[places])
        self.tree.set(places, weights)
        self.transitions += int(np.count_nonzero(self.tree.weights[places]) - before)

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields all that it holds, by name."""
        yield from self.steps.items()
        for name in ("successor", "goes_on", "serials"):
            yield name, getattr(self, name)
        yield "priorities", self.tree.weights[: self.capacity]
        for key, column in self.columns.items():
            yield from ((f"{key}.{name}", array) for name, array in column.arrays.items())

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for key, column in self.columns.items():
            if "pool" in column.arrays:  # a frame's place depends on the size that the pool had
                column.arrays["pool"] = np.empty_like(saved[f"{key}.pool"])
        for name, array in self.arrays():
            array[... if array.ndim == 0 else slice(len(saved[name]))] = saved[name]
        everywhere = np.arange(self.capacity)
        self.tree.set(everywhere, self.tree.weights[everywhere])
        self.written = int(self.serials.max()) + 1
        self.transitions = int(np.count_nonzero(self.tree.weights))
