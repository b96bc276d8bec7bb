"""Stores a Sequence as one padded array, with a row for each entity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from actorlearner.data.spaces import description
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import Path, spell
from actorlearner.data.spaces.observations import Leaf, key_of, leaves_of, sample_observations
from actorlearner.data.spaces.storage import Room
from actorlearner.errors import EnvFault, UsageError

SPACE = spaces.Sequence
_LARGEST = 2**28  # bytes, since an actor sends at most 1 GB at once


def describe(space: spaces.Sequence) -> dict[str, object]:
    return {"entity": description.describe(space.feature_space), "stack": bool(space.stack)}


def rebuild(data: Mapping[str, Any]) -> spaces.Sequence:
    return spaces.Sequence(description.rebuild(data["entity"]), stack=data["stack"])


def leaves(space: spaces.Sequence, path: Path, room: Room) -> tuple[list[Leaf], list[str]]:
    parts, left_out = leaves_of(space.feature_space, None, f"{spell('observation', path)}[i]")
    stacks_tuples = space.stack and isinstance(space.feature_space, spaces.Tuple)
    return [SequenceLeaf.of(parts, path, room.entities, stacks_tuples)], left_out


@dataclass(frozen=True, kw_only=True)
class SequenceLeaf(Leaf):
    """Stores a Sequence as [most entities, features + 1], padded with zeros. The last column is 1 for an entity.

    An entity's features are its `parts`, flattened and joined, with discrete ones one-hot.
    """

    padding = "A sequence has a row for each entity: its features, and then a 1. The other rows are zeros."

    rows: ClassVar[str] = "entities"  # what the rows are, as the option that limits them is named

    parts: tuple[Leaf, ...]
    # Whether a tuple holds the entities' stacked parts, as it does for Sequence(Tuple(...), stack=True).
    stacks_tuples: bool

    @classmethod
    def of(cls, parts: Sequence[Leaf], path: Path, most: int, stacks_tuples: bool = False) -> Self:
        """Lays out so many rows of these parts, unless they would take too much memory."""
        dtype = np.dtype(np.float64 if any(part.is_finer_than_float32 for part in parts) else np.float32)
        key = "/".join(map(str, (key_of(path), *cls.suffix)))
        leaf = cls(key, (), dtype, path, parts=tuple(parts), stacks_tuples=stacks_tuples)
        low = leaf.by_column([0 if part.sizes else part.low for part in parts], 0)
        high = leaf.by_column([1 if part.sizes else part.high for part in parts], 1)
        if (size := most * len(low) * dtype.itemsize) > _LARGEST:
            raise UsageError(
                f"padded to {most:,} {cls.rows}, {leaf.name} takes {size / 1e9:,.1f} GB at each step. "
                f"Lower --max-{cls.rows}."
            )
        return replace(leaf, shape=(most, len(low)), low=low, high=high)

    def with_room_for(self, value: Any, batch: tuple[int, ...]) -> Self:
        most = max(map(self.count, value if batch else [value]), default=0)
        return replace(self, shape=(max(most, self.shape[0]), *self.shape[1:]))

    def with_at_most(self, entities: int) -> Self:
        return replace(self, shape=(min(entities, self.shape[0]), *self.shape[1:]))

    def sample(self, count: int, rng: np.random.Generator) -> list[Any]:
        return [sample_observations(self.parts, n, rng) for n in rng.integers(1, self.shape[0] + 1, count)]

    def batch_of(self, value: object) -> tuple[int, ...]:
        try:
            self._columns(value)
        except EnvFault:
            if not hasattr(value, "__len__") or isinstance(value, Mapping):
                raise
            return (len(value),)
        return ()

    def check(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        if batch:
            if len(value) != batch[0]:
                raise EnvFault(f"{self.name} has {len(value)} sequences, but there are {batch[0]} envs.")
            return np.stack([self.check(each) for each in value])
        columns = self._columns(value)
        if (count := len(columns[0])) > self.shape[0]:
            raise EnvFault(f"{self.name} has {count} {self.rows}, but --max-{self.rows} is {self.shape[0]}. Raise it.")
        padded = np.zeros(self.shape, self.dtype)
        if count:
            features = [self._features(part, column) for part, column in zip(self.parts, columns, strict=True)]
            padded[:count, :-1] = np.concatenate(features, axis=1)
            padded[:count, -1] = 1
        return padded

    def count(self, value: object) -> int:
        """Returns how many entities one sequence has."""
        return len(self._columns(value)[0])

    def _columns(self, value: Any) -> list[np.ndarray]:
        """Returns each part of all the entities, [count, ...], whether they come listed or stacked."""
        listed = isinstance(value, list) or (isinstance(value, tuple) and not self.stacks_tuples)
        try:
            picked = [[part.pick(each) for each in value] if listed else part.pick(value) for part in self.parts]
            columns = [as_array(column).astype(self.dtype) for column in picked]
            count = len(columns[0])
        except (EnvFault, ValueError, TypeError):
            raise EnvFault(f"{self.name} is no sequence of the entities that its space describes.") from None
        for part, column in zip(self.parts, columns, strict=True):
            if column.shape != (count, *part.shape) and (count or column.shape != (0,)):
                name = spell(self.name, part.path)
                raise EnvFault(f"{name} has shape {column.shape}, but its space says {(count, *part.shape)}.")
        return columns

    def _features(self, part: Leaf, column: np.ndarray) -> np.ndarray:
        flat = column.reshape(len(column), -1)
        if not part.sizes:
            return flat
        if part.outside(flat).any():
            raise EnvFault(f"{spell(self.name, part.path)} has an entity that lies outside its space.")
        values = np.concatenate([np.arange(size) + start for size, start in zip(part.sizes, part.starts, strict=True)])
        return flat.repeat(part.sizes, axis=1) == values

    def by_column(self, of_parts: Sequence[ArrayLike], of_presence: float) -> np.ndarray:
        """Returns each part's value for every column that the part takes, and then `of_presence`."""
        shapes = [(sum(part.sizes),) if part.sizes else part.shape for part in self.parts]
        spread = [np.broadcast_to(value, shape).ravel() for value, shape in zip(of_parts, shapes, strict=True)]
        return np.concatenate([*spread, [of_presence]])
