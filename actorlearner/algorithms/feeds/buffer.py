"""Stores replay as a ring of rows, each an observation and the step that was taken from it, if there was one.

A row is known by its serial number, which is never used again; its place is that number modulo the capacity.
Successors are always younger than their predecessors, so a row that is still there has its successors too.
A rollout's last observation waits in a row without a step, which the slot's next rollout fills in.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from actorlearner.algorithms.feeds.columns import Column, StackedColumn
from actorlearner.algorithms.feeds.episode_index import EpisodeIndex
from actorlearner.algorithms.feeds.streams import Streams
from actorlearner.algorithms.feeds.sum_tree import SumTree
from actorlearner.data.rollout import Rollout, RolloutSpec

NO_STEP = -1
MOST_ROWS = 2**31 - 1


def buffer_bytes(spec: RolloutSpec, capacity: int, prioritised: bool, by_episode: bool) -> int:
    """Returns about how much memory a full buffer takes."""
    row = 4 + 8.3 * prioritised + 12 * by_episode
    row += sum(math.prod(each.shape) * each.dtype.itemsize for each in spec.arrays if each.replayed)
    if spec.state_size:
        row += 9 + (4 * spec.state_size + 200) / spec.length
    for leaf in spec.leaves:
        size = math.prod(leaf.shape) * leaf.dtype.itemsize
        row += 1.05 * size / leaf.frames + 8 * leaf.frames if leaf.frames > 1 else size
    return int(row * capacity)


class Windows(NamedTuple):
    """Holds N windows of up to n steps as arrays on the host, with raw rewards. `Transitions` gives the shapes."""

    obs: dict[str, np.ndarray]
    actions: dict[str, np.ndarray]
    rewards: np.ndarray
    last: np.ndarray
    terminated: np.ndarray
    next_obs: dict[str, np.ndarray]
    costs: dict[str, np.ndarray]  # each as the rewards are
    timing: dict[str, np.ndarray]


class Buffer:
    def __init__(self, spec: RolloutSpec, capacity: int, prioritised: bool = False, by_episode: bool = False) -> None:
        """Takes the `spec` of the batches that will be added. `by_episode` keeps an index of the episodes."""
        self.capacity = capacity
        rows = (spec.length + 1) * spec.width
        self.columns = {
            leaf.key: StackedColumn(leaf, capacity, rows) if leaf.frames > 1 else Column(leaf, capacity)
            for leaf in spec.leaves
        }
        self._stacked = [column for column in self.columns.values() if isinstance(column, StackedColumn)]
        self._replayed = [each for each in spec.arrays if each.replayed]
        self.steps = {each.name: np.zeros((capacity, *each.shape), each.dtype) for each in self._replayed}
        self._actions = {kind: self.steps[f"actions/{kind}"] for kind in spec.actions.layout()}
        # The place of the next observation. A step that terminates has none, and is its own successor.
        self.successor = np.full(capacity, NO_STEP, np.int32)
        self.tree = SumTree(capacity) if prioritised else None
        self.episodes = EpisodeIndex(capacity) if by_episode else None
        self.streams = Streams(capacity, spec.state_size) if spec.state_size else None
        self.written = 0
        self.transitions = 0
        # For each slot, the serial of the row that waits for a step (or -1), and the number that this step must have.
        self._waiting = np.zeros((0, 2), np.int64)

    def add(self, rollout: Rollout, priority: float = 1.0) -> None:
        slots = rollout.slots.tolist()
        if len(set(slots)) == len(slots):
            return self._add(rollout, priority)
        # The batch has several rollouts of one actor, which may follow each other.
        seen: Counter[int] = Counter()
        turns = np.zeros(len(slots), int)
        for column, slot in enumerate(slots):
            turns[column] = seen[slot]
            seen[slot] += 1
        for turn in range(turns.max() + 1):
            self._add(rollout.columns(np.flatnonzero(turns == turn)), priority)

    def _add(self, rollout: Rollout, priority: float) -> None:
        valid = rollout.valid
        ended = rollout.terminated | rollout.truncated
        goes_on = valid & ~ended
        kept = np.zeros((len(valid) + 1, valid.shape[1]), bool)
        kept[:-1] = valid
        kept[1:] |= goes_on
        serials, joined, count = self._number(rollout, kept)
        fresh = self._clear(count + len(rollout.final_index))
        places = serials % self.capacity
        final_places = fresh[count:]
        successor = np.where(goes_on, places[1:], places[:-1])
        successor[tuple(rollout.final_index.T)] = final_places
        for column in self.columns.values():
            column.write(rollout, kept, places[kept], final_places)
        steps = places[:-1][valid]
        for each in self._replayed:
            self.steps[each.name][steps] = each.of(rollout)[valid]
        self.successor[steps] = successor[valid]
        self.transitions += len(steps)
        self._wait_for_more(rollout, serials, goes_on)
        if self.tree:
            self.tree.set(np.concatenate([fresh, steps]), np.repeat([0, priority], [len(fresh), len(steps)]))
        if self.episodes:
            follows = np.concatenate([joined[None], goes_on[:-1]])
            self.episodes.add(rollout, serials[:-1], follows, fresh, self.written)
        if self.streams:
            self.streams.add(rollout, places[:-1], joined)

    def _number(self, rollout: Rollout, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns the kept rows' serials, which columns begin in a row that was waiting, and the count of new rows."""
        if (missing := rollout.slots.max() + 1 - len(self._waiting)) > 0:
            self._waiting = np.pad(self._waiting, ((0, missing), (0, 0)), constant_values=-1)
        row, step = self._waiting[rollout.slots].T
        oldest = self.written + np.count_nonzero(kept) + len(rollout.final_index) - self.capacity
        joined = kept[0] & (step == rollout.first_step) & (row >= max(0, oldest))
        new = kept.T.copy()  # column by column, so that the rows of a window lie together in memory
        new[:, 0] &= ~joined
        serials = new.cumsum().reshape(new.shape).T + (self.written - 1)
        count = int(serials[-1, -1]) + 1 - self.written
        serials[0, joined] = row[joined]
        return serials, joined, count

    def _clear(self, count: int) -> np.ndarray:
        """Takes the oldest rows for new ones, and returns their places."""
        places = np.arange(self.written, self.written + count) % self.capacity
        self.written += count
        self._forget(places)
        return places

    def _forget(self, places: np.ndarray) -> None:
        if self.streams:  # steps that have lost their recurrent state go too
            places = self.streams.remove(places)
            if self.tree:
                self.tree.set(places, 0.0)
        self.transitions -= int(np.count_nonzero(self.successor[places] != NO_STEP))
        self.successor[places] = NO_STEP

    def _wait_for_more(self, rollout: Rollout, serials: np.ndarray, goes_on: np.ndarray) -> None:
        columns = np.flatnonzero(rollout.valid.any(0))
        after = len(goes_on) - rollout.valid[::-1].argmax(0)[columns]  # the row after the column's last step
        slots = rollout.slots[columns]
        self._waiting[slots, 0] = np.where(goes_on[after - 1, columns], serials[after, columns], -1)
        self._waiting[slots, 1] = rollout.first_step[columns] + after

    def sample(self, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Draws the places of [minibatches, N] transitions."""
        while True:
            if self.tree:
                fractions = (np.arange(shape[1]) + rng.random(shape)) / shape[1]
                places = self.tree.find(fractions.ravel())
            else:
                places = self._uniform(shape[0] * shape[1], rng)
            if self.has_frames(places):
                return places.reshape(shape)
            self.forget_lost_frames()

    def has_frames(self, places: np.ndarray) -> bool:
        """Says whether the frame stacks of these rows are whole. Those of the steps after them then are too."""
        return not any(column.lost(places).any() for column in self._stacked)

    def forget_lost_frames(self) -> None:
        """Forgets every step whose frame stack is no longer whole."""
        for column in self._stacked:
            held = np.flatnonzero(self.successor != NO_STEP)
            self._forget(lost := held[column.lost(held)])
            if self.tree:
                self.tree.set(lost, 0.0)

    def _uniform(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws rows and keeps those that are transitions."""
        filled = min(self.written, self.capacity)
        places = np.zeros(0, np.int64)
        while len(places) < count:
            drawn = rng.integers(filled, size=min(count * filled // self.transitions + 64, 16 * count))
            places = np.concatenate([places, drawn[self.successor.take(drawn) != NO_STEP]])
        return places[:count]

    def read(self, places: np.ndarray, steps: int, single: np.ndarray | None = None) -> Windows:
        """Returns the windows that start at `places`. Those whose indices are in `single` are one step long."""
        rows, last = self.window(places, steps)
        if single is not None:
            rows[:, single] = places[single]
            last[:, single] = (np.arange(steps) == 0)[:, None]
        successors = self.successor.take(rows[-1])
        return Windows(
            obs=self.observations(places),
            actions={kind: array.take(places, 0) for kind, array in self._actions.items()},
            rewards=self.steps["reward"].take(rows),
            last=last,
            terminated=successors == rows[-1],
            next_obs=self.observations(successors),
            costs=self._entries("costs", rows),
            timing=self._entries("timing", rows),
        )

    def _entries(self, field: str, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {str(each.key): self.steps[each.name].take(rows) for each in self._replayed if each.field == field}

    def window(self, places: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places of up to `steps` transitions in a row, and which is each window's last, both [steps, N].

        A window that is cut short, because its episode has ended or the next step is not there, repeats its last place.
        """
        rows = np.empty((steps, len(places)), np.int64)
        last = np.ones(rows.shape, bool)
        rows[0] = places
        for step in range(1, steps):
            following = self.successor.take(rows[step - 1])
            rows[step] = np.where(self.successor.take(following) == NO_STEP, rows[step - 1], following)
        np.equal(rows[:-1], rows[1:], out=last[:-1])
        last[1:] &= ~last[:-1]
        return rows, last

    def observations(self, places: np.ndarray) -> dict[str, np.ndarray]:
        return {key: column.read(places) for key, column in self.columns.items()}

    def serials(self, places: np.ndarray) -> np.ndarray:
        return self.written - 1 - (self.written - 1 - places) % self.capacity

    def prioritise(self, serials: np.ndarray, priorities: np.ndarray) -> None:
        """Sets priorities, except of rows that have been overwritten since they were sampled."""
        assert self.tree
        places = serials % self.capacity
        still = (serials >= self.written - self.capacity) & (self.successor[places] != NO_STEP)
        self.tree.set(places[still], priorities[still])

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the arrays that hold its rows, by name."""
        yield from self.steps.items()
        yield "successor", self.successor
        if self.tree:
            yield "priorities", self.tree.weights[: self.capacity]
        for key, column in self.columns.items():
            yield from ((f"{key}.{name}", array) for name, array in column.arrays.items())

    def state(self) -> dict[str, np.ndarray]:
        """Returns views of all that it holds, without the rows and frames that are still empty."""
        arrays = dict(self.arrays())
        for name, array in arrays.items():
            filled = arrays[name.removesuffix("pool") + "written"] if name.endswith(".pool") else self.written
            arrays[name] = array[: int(filled)] if array.ndim else array
        arrays |= {"capacity": np.array(self.capacity), "written": np.array(self.written), "waiting": self._waiting}
        arrays |= {f"{column.leaf.key}.frames": np.array(len(column.arrays["pool"])) for column in self._stacked}
        return (
            arrays | (self.episodes.state() if self.episodes else {}) | (self.streams.state() if self.streams else {})
        )

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Takes back the `state` of a buffer of the same capacity. It may have had no priorities, or fewer entities."""
        for column in self._stacked:  # a frame's place depends on the size that the pool had
            pool = column.arrays["pool"]
            column.arrays["pool"] = np.zeros((int(saved[f"{column.leaf.key}.frames"]), pool.shape[1]), pool.dtype)
        for name, array in self.arrays():
            if name != "priorities":
                array[tuple(map(slice, saved[name].shape))] = saved[name]
        self.written = int(saved["written"])
        self._waiting = saved["waiting"].copy()
        held = np.flatnonzero(self.successor != NO_STEP)
        self.transitions = len(held)
        if self.tree:
            self.tree.set(held, saved["priorities"][held] if "priorities" in saved else 1.0)
        if self.episodes:
            self.episodes.restore(saved)
        if self.streams:
            self.streams.restore(saved)
