"""Values of a space, stored as one array per leaf with one row per env."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actorlearner.errors import EnvFault

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Path = tuple[Any, ...]

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    """A part of a space with no parts of its own. Text and the like have dtype object."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype


def leaves(space: Space, path: Path = ()) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    elif isinstance(space, _NUMERIC):
        yield Leaf(path, space.shape or (), np.dtype(space.dtype))
    else:
        yield Leaf(path, (), np.dtype(object))


class Columns:
    """A batch of values of `space`. Writes are checked against it, and reads are copies."""

    def __init__(self, name: str, space: Space, rows: range, allocate: Allocate) -> None:
        self.name, self.space, self.rows = name, space, rows
        self.leaves = list(leaves(space))
        self.arrays = [allocate(leaf.shape, leaf.dtype) for leaf in self.leaves]
        self._pairs = list(zip(self.leaves, self.arrays, strict=True))
        self._flat = not isinstance(space, spaces.Dict | spaces.Tuple)

    def write_row(self, row: int, value: Any) -> None:
        for leaf, array in self._pairs:
            part = self._find(leaf, value, row) if leaf.path else value
            if type(part) is np.ndarray and part.dtype is leaf.dtype and part.shape == leaf.shape:
                array[row] = part
            elif leaf.dtype.hasobject:
                array[row] = deepcopy(part)
            else:
                array[row] = self._checked(leaf, part, leaf.shape, row)

    def write(self, batch: Any, where: np.ndarray | slice = slice(None)) -> None:
        """Stores the rows `where` of a whole batch."""
        for leaf, array in self._pairs:
            part = self._find(leaf, batch, None)
            if not leaf.dtype.hasobject:
                array[where] = self._checked(leaf, part, array.shape, None, where)
            elif len(part) == len(array):
                array[where] = objects(deepcopy(part))[where]
            else:
                raise self._fault(leaf, None, f"has {len(part)} entries, but there are {len(array)} envs")

    def read(self) -> Any:
        """The batch, laid out as by Gymnasium's `batch_space`."""
        parts = (tuple(array) if array.dtype.hasobject else array.copy() for array in self.arrays)
        return _assemble(self.space, parts)

    def read_rows(self, rows: np.ndarray | None = None) -> list[Any]:
        """One value for each of `rows`, or for every row."""
        copies = [array.copy() if rows is None else array[rows] for array in self.arrays]
        if self._flat:
            return list(copies[0])
        count = len(self.rows if rows is None else rows)
        return [_assemble(self.space, (copy[row] for copy in copies)) for row in range(count)]

    def _find(self, leaf: Leaf, value: Any, row: int | None) -> Any:
        try:
            for key in leaf.path:
                value = value[key]
        except (LookupError, TypeError):
            raise self._fault(leaf, row, "is missing, but its space has it") from None
        return value

    def _checked(
        self, leaf: Leaf, part: Any, shape: tuple[int, ...], row: int | None, where: Any = Ellipsis
    ) -> np.ndarray:
        try:
            given = np.asarray(part)
        except ValueError:
            raise self._fault(leaf, row, f"is ragged, but its space says {shape}") from None
        if given.shape != shape:
            raise self._fault(leaf, row, f"has shape {given.shape}, but its space says {shape}")
        given = given[where]
        if given.dtype == leaf.dtype:
            return given
        if given.dtype.kind not in "biuf":
            raise self._fault(leaf, row, f"holds {given.dtype} values, but its space says {leaf.dtype}")
        with np.errstate(invalid="ignore"):
            cast = given.astype(leaf.dtype)
        if leaf.dtype.kind != "f" and not np.array_equal(cast, given):
            raise self._fault(leaf, row, f"holds {given.dtype} values that do not fit its space's {leaf.dtype}")
        return cast

    def _fault(self, leaf: Leaf, row: int | None, what: str) -> EnvFault:
        who = f"envs {self.rows[0]} to {self.rows[-1]}" if row is None else f"env {self.rows[row]}"
        field = "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in leaf.path)
        return EnvFault(f"{who}: {self.name}{field} {what}. Change the {self.name} or the space so that they agree.")


def objects(values: Any) -> np.ndarray:
    """A one-dimensional object array, whatever the values are."""
    return np.fromiter(values, dtype=object, count=len(values))


def _assemble(space: Space, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, parts) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, parts) for part in space)
    return next(parts)
