"""Keeps an observation as a flat dict of arrays, one for each leaf of its space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces.conversion import as_array
from actorlearner.spaces.description import HUGE, RULES, Path, spell, walk

MASK = "action_mask"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # the keys of a goal env
# The smallest side that the Nature CNN can take. Images below it are grids.
SCREEN_SIDE = 36
# A normalised screen of bytes is divided by this share of its range: by 32 where that is 255. Screens are mostly a
# still background, whose deviation says little about what moves on it.
SCREEN_DEVIATION = 32 / 255


@dataclass(frozen=True)
class Leaf:
    """Describes one array of an observation, and how a policy is to understand it."""

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    path: Path = ()
    # Images: the order of their axes. S is a stack of frames. Inside rollouts and networks it is always HWC.
    axes: Literal["HW", "HWC", "CHW", "SHWC"] | None = None
    # Discrete and MultiDiscrete: the size and first value of each entry.
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    # How many consecutive frames the channels hold.
    frames: int = 1
    # The declared bounds: one number, or one for each entry.
    low: Any = field(default=-math.inf, compare=False)
    high: Any = field(default=math.inf, compare=False)
    raw: bool = False  # whether its values are to reach the network as they are
    rules: int = RULES
    critic_only: bool = False  # whether the choice of actions must do without it

    @property
    def name(self) -> str:
        return spell("observation", self.path)

    @property
    def is_screen(self) -> bool:
        return self.axes is not None and min(self.shape[self.axes.index(side)] for side in "HW") >= SCREEN_SIDE

    @property
    def is_byte_screen(self) -> bool:
        return self.is_screen and self.dtype == np.uint8

    @property
    def is_flags(self) -> bool:
        zero_or_one = self.dtype.kind in "iu" and np.min(self.low) >= 0 and np.max(self.high) <= 1
        return bool(self.dtype.kind == "b" or (zero_or_one and self.rules > 1))

    @property
    def is_finer_than_float32(self) -> bool:
        """Says whether it holds numbers of which float32 would lose digits."""
        few_digits = self.dtype.kind != "f" and np.min(self.low) >= -(2**24) and np.max(self.high) <= 2**24
        return not (self.sizes or few_digits or np.can_cast(self.dtype, np.float32))

    @property
    def may_be_infinite(self) -> bool:
        return bool(self.dtype.kind == "f" and (np.isinf(self.low).any() or np.isinf(self.high).any()))

    @property
    def peak(self) -> float:
        """Returns what an image is divided by to lie within -1 and 1. It is 1 for whatever is not scaled so."""
        if self.rules == 1:
            return 255.0 if self.is_byte_screen else 1.0
        peak = max(abs(float(np.min(self.low))), abs(float(np.max(self.high))))
        return peak if self.axes and not self.raw and 0 < peak < HUGE else 1.0

    def is_normalised(self, normalise: bool) -> bool:
        return normalise and not (self.sizes or self.raw or self.is_flags)

    def explain(self, normalise: bool) -> str:
        """Says what kind of thing the leaf is taken for, and what is done to its values."""
        if self.sizes:
            return f"{'categories' if self.shape else 'category'}, one-hot"
        kind = "image" if self.axes else "flags" if self.is_flags else "table" if len(self.shape) > 1 else "vector"
        if not self.is_normalised(normalise):
            return f"{kind}, as given" if self.peak == 1 else f"{kind}, scaled by 1/{self.peak:g}"
        if self.is_byte_screen:
            return f"image, centred and scaled by 1/{self.peak * SCREEN_DEVIATION:.3g}"
        return f"{kind}, standardised"

    def faulty(self, values: np.ndarray) -> np.ndarray:
        """Returns which floats are NaN, or an infinity that the bounds do not allow."""
        return ~(np.isfinite(values) | (values == self.low) | (values == self.high))

    def batch_of(self, value: Any) -> tuple[int, ...]:
        """Returns (N,) if `value` is a batch of N of this leaf, and () if it is one."""
        return np.shape(value)[:1] if np.ndim(value) > len(self.shape) else ()

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Returns which of a batch of discrete values lie outside the space."""
        if not self.sizes:
            return np.zeros(0, bool)
        index = values.reshape(-1, len(self.sizes)) - np.array(self.starts)
        return ((index < 0) | (index >= self.sizes)).any(axis=1)

    def pick(self, observation: Any) -> Any:
        try:
            for part in self.path:
                observation = observation[part]
        except (KeyError, IndexError, TypeError):
            raise EnvFault(f"{self.name} is missing, but its space has it.") from None
        return observation

    def check(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Returns `value` as an array of this leaf's shape, or raises an EnvFault. Nothing is broadcast."""
        try:
            array = as_array(value)
        except ValueError:
            raise EnvFault(f"{self.name} is ragged, but its space says {self.shape}.") from None
        if array.shape != batch + self.shape:
            if self.shape not in ((), (1,)) or array.shape not in (batch, (*batch, 1)):
                raise EnvFault(f"{self.name} has shape {array.shape}, but its space says {batch + self.shape}.")
            array = array.reshape(batch + self.shape)
        if array.dtype.hasobject:
            array = self._numbers(array)
        if array.dtype.kind not in "biuf":
            raise EnvFault(f"{self.name} holds {array.dtype} values, but its space says {self.dtype}.")
        if array.dtype.kind == "f" and self.dtype.kind != "f" and (odd := array != array.round()).any():
            raise EnvFault(
                f"{self.name} holds {array[odd][0]}, but its space says {self.dtype}. Declare it as float32."
            )
        return array

    def _numbers(self, objects: np.ndarray) -> np.ndarray:
        """Reads an array of Python objects, such as a row of a table whose columns differ in type."""
        for index, each in enumerate(objects.flat):
            if not isinstance(each, Real | Decimal | np.bool_):
                raise EnvFault(f"{self.name} holds {each!r:.40} at entry {index}, but its space says {self.dtype}.")
        numbers = np.array(objects.tolist())
        return numbers.astype(float) if numbers.dtype.hasobject else numbers


@dataclass(frozen=True, kw_only=True)
class SequenceLeaf(Leaf):
    """Stores a Sequence as [most entities, features + 1], padded with zeros. The last column is 1 for an entity.

    An entity's features are its `parts`, flattened and joined, with discrete ones one-hot.
    """

    parts: tuple[Leaf, ...]
    # Whether a tuple holds the entities' stacked parts, as it does for Sequence(Tuple(...), stack=True).
    stacks_tuples: bool

    def explain(self, normalise: bool) -> str:
        values = "standardised" if self.is_normalised(normalise) else "as given"
        return f"sequence of up to {self.shape[0]} entities, {values}, pooled without order"

    def batch_of(self, value: Any) -> tuple[int, ...]:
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
            raise EnvFault(f"{self.name} has {count} entities, but --max-entities is {self.shape[0]}. Raise it.")
        padded = np.zeros(self.shape, self.dtype)
        if count:
            features = [self._features(part, column) for part, column in zip(self.parts, columns, strict=True)]
            padded[:count, :-1] = np.concatenate(features, axis=1)
            padded[:count, -1] = 1
        return padded

    def count(self, value: Any) -> int:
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

    def by_column(self, of_part: Any, of_presence: Any) -> np.ndarray:
        """Returns `of_part(part)` for each column that a part takes, and then `of_presence`."""
        shapes = [(sum(part.sizes),) if part.sizes else part.shape for part in self.parts]
        spread = [np.broadcast_to(of_part(part), shape).ravel() for part, shape in zip(self.parts, shapes, strict=True)]
        return np.concatenate([*spread, [of_presence]])


def leaves_of(space: Space, max_entities: int | None, root: str = "observation") -> tuple[list[Leaf], list[str]]:
    """Returns the leaves that a network sees, none of them an image yet, and the names of the text that it does not.

    `max_entities` is None for the space of one entity, which can hold neither a Sequence nor a mask.
    """
    leaves: list[Leaf] = []
    left_out = []
    for path, part in walk(space):
        name = spell(root, path)
        if path[:1] == (MASK,) and max_entities:
            continue
        if isinstance(part, spaces.Text) or (part.shape is None and np.dtype(part.dtype or object).kind in "US"):
            left_out.append(name)
        elif isinstance(part, spaces.Sequence) and max_entities:
            parts, texts = leaves_of(part.feature_space, None, f"{name}[i]")
            leaves.append(_sequence_leaf(path, part, tuple(parts), max_entities))
            left_out += texts
        elif not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise UsageError(
                f"{name} is a {type(part).__name__} space, which is not supported. Use Box, Discrete, MultiDiscrete or "
                "MultiBinary, alone, in a Dict or Tuple, or in one Sequence."
            )
        elif 0 not in (leaf := _leaf(path, part)).shape:
            leaves.append(leaf)
    if not leaves:
        raise UsageError(f"the observation space {space} has no numbers to learn from. Encode its text in a wrapper.")
    return leaves, left_out


def _key(path: Path) -> str:
    return "/".join(map(str, path)) or "observation"


def _leaf(path: Path, space: Any) -> Leaf:
    leaf = Leaf(_key(path), tuple(int(n) for n in space.shape), np.dtype(space.dtype), path, low=0, high=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        starts = np.ravel(space.start)
        leaf = replace(leaf, low=starts.min(), high=(starts + sizes).max() - 1)
        return replace(leaf, sizes=tuple(sizes.tolist()), starts=tuple(starts.tolist()))
    if isinstance(space, spaces.Box) and space.low.size:
        low, high = (side.flat[0] if (side == side.flat[0]).all() else side for side in (space.low, space.high))
        return replace(leaf, low=low, high=high)
    return leaf


def _sequence_leaf(path: Path, space: spaces.Sequence, parts: tuple[Leaf, ...], max_entities: int) -> SequenceLeaf:
    stacks_tuples = space.stack and isinstance(space.feature_space, spaces.Tuple)
    dtype = np.dtype(np.float64 if any(part.is_finer_than_float32 for part in parts) else np.float32)
    leaf = SequenceLeaf(_key(path), (), dtype, path, parts=parts, stacks_tuples=stacks_tuples)
    low = leaf.by_column(lambda part: 0 if part.sizes else part.low, 0)
    high = leaf.by_column(lambda part: 1 if part.sizes else part.high, 1)
    return replace(leaf, shape=(max_entities, len(low)), low=low, high=high)
