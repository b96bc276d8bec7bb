"""Holds one step of a batch of envs in arrays, with one row for each env."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from types import EllipsisType
from typing import Any, TypeGuard

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import walk
from actorlearner.data.spaces.observations import Leaf
from actorlearner.errors import EnvFault

Allocate = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Columns:
    """Holds a batch of nested values as one array for each leaf. What is written is checked against the leaves."""

    def __init__(self, name: str, leaves: list[Leaf], allocate: Allocate) -> None:
        self.name = name
        self.leaves = leaves
        self.arrays = {leaf.key: allocate(leaf.shape, leaf.dtype) for leaf in leaves}
        # Whether whole batches of integers are kept as they are given, which spares a copy of each image.
        self.borrows = False

    def write_row(self, row: int, value: object) -> None:
        for leaf in self.leaves:
            self.arrays[leaf.key][row] = self._checked(leaf, value, ())

    def write(self, batch: object, rows: np.ndarray | EllipsisType = ...) -> None:
        """Stores `rows` of a whole batch."""
        for leaf in self.leaves:
            part = self._checked(leaf, batch, self.arrays[leaf.key].shape[:1])
            if self.borrows and leaf.dtype.kind != "f":
                self.arrays[leaf.key] = part
            else:
                self.arrays[leaf.key][rows] = part[rows]

    def read(self, space: Space, rows: np.ndarray | EllipsisType = ...) -> Any:
        """Returns a copy of `rows`, nested as by Gymnasium's `batch_space`. The leaves must be `all_leaves(space)`."""
        parts = (array[rows] for array in self.arrays.values())
        return _nested(space, (tuple(part) if part.dtype.hasobject else part.copy() for part in parts))

    def _checked(self, leaf: Leaf, value: object, batch: tuple[int, ...]) -> Any:
        try:
            part = leaf.pick(value)
            if type(part) is np.ndarray and part.dtype == leaf.dtype and part.shape == batch + leaf.shape:
                return part
            if leaf.dtype.hasobject:
                if batch and len(part) != batch[0]:
                    raise EnvFault(f"{leaf.name} has {len(part)} entries, but there are {batch[0]} envs.")
                return object_array(deepcopy(part)) if batch else deepcopy(part)
            given = leaf.check(part, batch)
            cast = given.astype(leaf.dtype, copy=False)
            if leaf.dtype.kind in "iu" and cast is not given and not np.array_equal(cast, given):
                raise EnvFault(f"{leaf.name} holds {given.dtype} values that do not fit its space's {leaf.dtype}.")
            return cast
        except EnvFault as error:
            raise EnvFault(str(error).replace("observation", self.name, 1)) from None


class StepArrays:
    """Holds what a step gives. A row of `final_observations` means something only where `has_final` is set."""

    def __init__(self, leaves: list[Leaf], allocate: Allocate) -> None:
        self.observations = Columns("observation", leaves, allocate)
        self.final_observations = Columns("the final observation", leaves, allocate)
        self.has_final = allocate((), bool)
        self.rewards = allocate((), float)
        self.terminated = allocate((), bool)
        self.truncated = allocate((), bool)

    def write_outcomes(self, rewards: object, terminated: object, truncated: object) -> None:
        """Stores a whole batch's rewards and flags, and forgets the last step's final observations."""
        for array, values in ((self.rewards, rewards), (self.terminated, terminated), (self.truncated, truncated)):
            given = values if type(values) is np.ndarray else as_array(values)
            if given.shape != array.shape:
                raise EnvFault(f"a vector env's rewards, terminated and truncated must each have shape {array.shape}.")
            array[:] = given
        self.has_final.fill(False)

    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


def all_leaves(space: Space) -> list[Leaf]:
    """Returns a leaf for every part of a space, in its own order. Text and the like have the dtype object."""
    return [
        Leaf(str(path), part.shape or (), np.dtype(part.dtype), path)
        if isinstance(part, _NUMERIC)
        else Leaf(str(path), (), np.dtype(object), path)
        for path, part in walk(space, declared=True)
    ]


def split_rows(space: Space, batch: object, count: int) -> np.ndarray | list[Any]:
    """Returns a sequence of each env's value in a nested batch."""
    if isinstance(batch, np.ndarray):
        return batch
    parts = [leaf.pick(batch) for leaf in all_leaves(space)]
    return [_nested(space, (part[row] for part in parts)) for row in range(count)]


def stacked(space: Space, values: Sequence[object]) -> object:
    """Undoes `split_rows`. A part that is no array, such as a text, becomes a list."""
    columns = (([leaf.pick(value) for value in values], leaf.dtype) for leaf in all_leaves(space))
    return _nested(space, (column if dtype.hasobject else np.array(column, dtype) for column, dtype in columns))


def object_array(values: Collection[object]) -> np.ndarray:
    """Returns a one-dimensional array of the values, whatever they are."""
    return np.fromiter(values, dtype=object, count=len(values))


def lists_rows(value: object) -> TypeGuard[list[object] | np.ndarray]:
    """Returns whether a value lists something for each env, as opposed to being a dense or nested batch."""
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject)


def _nested(space: Space, parts: Iterator[object]) -> object:
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, parts) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, parts) for part in space)
    return next(parts)
