"""Keeps an observation as a flat dict of arrays, one for each leaf of its space."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import reduce
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium import Space, spaces

from actorlearner.data.spaces import storage
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import Path, spell, walk
from actorlearner.errors import EnvFault, UsageError

MASK = "action_mask"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"  # the keys of a goal env
# The smallest side that the Nature CNN can take. Images below it are grids.
SCREEN_SIDE = 36
Axes = Literal["HW", "HWC", "CHW", "SHWC"]
# An infinite reading becomes this where no normaliser would clip it.
FAR = 1000.0


@dataclass(frozen=True)
class Leaf:
    """Describes how one array of an observation is stored. `policy/inputs/` says how a policy reads it."""

    padding: ClassVar[str] = ""  # where values vary in size, a sentence on how they are padded
    suffix: ClassVar[Path] = ()  # where a value takes several leaves, the name of each but the first

    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    path: Path = ()
    # What a policy takes for an image: the order of its axes. S is a stack of frames. In rollouts it is always HWC.
    axes: Axes | None = None
    # Discrete and MultiDiscrete: the size and first value of each entry.
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    # How many consecutive frames the channels hold.
    frames: int = 1
    # The declared bounds: one number, or one for each entry.
    low: float | np.ndarray = field(default=-math.inf, compare=False)
    high: float | np.ndarray = field(default=math.inf, compare=False)
    critic_only: bool = False  # whether the choice of actions must do without it

    @property
    def name(self) -> str:
        return ".".join(map(str, (spell("observation", self.path), *self.suffix)))

    @property
    def is_added(self) -> bool:
        """Says whether it is no part of the env's observation, but an agent's input or the last action or reward."""
        return self.key.startswith(("@agent", "@last_"))

    @property
    def is_screen(self) -> bool:
        return self.axes is not None and min(self.shape[self.axes.index(side)] for side in "HW") >= SCREEN_SIDE

    @property
    def is_byte_screen(self) -> bool:
        return self.is_screen and self.dtype == np.uint8

    @property
    def is_padded(self) -> bool:
        return bool(self.padding)

    @property
    def holds_flags(self) -> bool:
        zero_or_one = self.dtype.kind in "iu" and np.min(self.low) >= 0 and np.max(self.high) <= 1
        return bool(self.dtype.kind == "b" or zero_or_one)

    @property
    def is_finer_than_float32(self) -> bool:
        """Says whether it holds numbers of which float32 would lose digits."""
        few_digits = self.dtype.kind != "f" and np.min(self.low) >= -(2**24) and np.max(self.high) <= 2**24
        return not (self.sizes or few_digits or np.can_cast(self.dtype, np.float32))

    @property
    def may_be_infinite(self) -> bool:
        return bool(self.dtype.kind == "f" and (np.isinf(self.low).any() or np.isinf(self.high).any()))

    def describe(self) -> list[object]:
        """Returns, as plain data, what a rollout needs to know of it."""
        return [self.key, self.shape, self.dtype.str, self.path, self.axes, self.sizes, self.starts, self.frames]

    @staticmethod
    def rebuild(data: Sequence[Any]) -> "Leaf":
        key, shape, dtype, path, axes, sizes, starts, frames = data
        return Leaf(key, tuple(shape), np.dtype(dtype), tuple(path), axes, tuple(sizes), tuple(starts), frames)

    def with_room_for(self, value: object, batch: tuple[int, ...]) -> Self:
        """Returns the leaf, padded further if `value` needs that."""
        return self

    def with_at_most(self, entities: int) -> Self:
        """Returns the leaf with no more room than that, if it is one that is padded."""
        return self

    def sample(self, count: int, rng: np.random.Generator) -> object:
        """Returns a batch of random values, as `check` takes them."""
        if self.sizes:
            return (rng.integers(self.sizes, size=(count, len(self.sizes))) + self.starts).reshape(count, *self.shape)
        # Not Gymnasium's samples: bounds such as the largest float32 mean "none", and values near them overflow.
        low, high = (np.asarray(bound, float) for bound in (self.low, self.high))
        bounded = (low > -1e4) & (high < 1e4)
        centre = np.clip(0.0, low, high)
        ends = np.where(bounded, low, centre - 2), np.where(bounded, high, centre + 2)
        values = rng.uniform(*ends, (count, *self.shape)).clip(low, high)
        return values if self.dtype.kind == "f" else values.round()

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

    def check(self, value: object, batch: tuple[int, ...] = ()) -> np.ndarray:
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


def leaves_of(
    space: Space, room: storage.Room | None, root: str = "observation", ignored: Sequence[str] = ()
) -> tuple[list[Leaf], list[str]]:
    """Returns the leaves that a network sees, none of them an image yet, and the names of the text that it does not.

    `room` is None for the space of one entity, whose parts have fixed sizes. `ignored` keys take all under them along.
    """
    leaves: list[Leaf] = []
    left_out = []
    for path, part in walk(space):
        name = spell(root, path)
        stored = storage.of(part)
        if (path[:1] == (MASK,) and room) or any(lies_under(key_of(path), key) for key in ignored):
            continue
        if room and stored:
            padded, texts = stored.leaves(part, path, room)
            leaves += padded
            left_out += texts
        elif stored and stored.SPACE is spaces.Text:
            left_out.append(name)
        elif not isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            fix = (
                "one of Gymnasium's spaces, or --ignore-keys" if room else "Box, Discrete, MultiDiscrete or MultiBinary"
            )
            raise UsageError(f"{name} is a {type(part).__name__} space, which is not supported there. Use {fix}.")
        elif 0 not in (leaf := _leaf(path, part)).shape:
            leaves.append(leaf)
    if not leaves:
        raise UsageError(f"{root} has no numbers to learn from: its space is {space}.")
    return leaves, left_out


def lies_under(key: str, other: str) -> bool:
    """Says whether a key is the other one, or is nested under it."""
    return f"{key}/".startswith(f"{other}/")


def sample_observations(leaves: Sequence[Leaf], count: int, rng: np.random.Generator) -> object:
    """Returns a batch of random observations, nested in dicts so that each leaf can `pick` its own."""
    return nested((leaf.path, leaf.sample(count, rng)) for leaf in leaves)


def nested(values: Iterable[tuple[Path, object]]) -> object:
    root: dict[str | int, Any] = {}
    for path, value in values:
        *levels, last = ("observation", *path)
        reduce(lambda level, key: level.setdefault(key, {}), levels, root)[last] = value
    return root["observation"]


def key_of(path: Path) -> str:
    return "/".join(map(str, path)) or "observation"


def _leaf(path: Path, space: Space) -> Leaf:
    leaf = Leaf(key_of(path), tuple(int(n) for n in space.shape or ()), np.dtype(space.dtype), path, low=0, high=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        starts = np.ravel(space.start)
        leaf = replace(leaf, low=starts.min(), high=(starts + sizes).max() - 1)
        return replace(leaf, sizes=tuple(sizes.tolist()), starts=tuple(starts.tolist()))
    if isinstance(space, spaces.Box) and space.low.size:
        low, high = (side.flat[0] if (side == side.flat[0]).all() else side for side in (space.low, space.high))
        return replace(leaf, low=low, high=high)
    return leaf


@dataclass(frozen=True)
class Arrangement:
    """Puts the channels of images last, and replaces infinite readings. It needs no torch, so any actor can do it."""

    axes: Mapping[str, str]  # of each image, by its key
    capped: Sequence[str]  # the keys whose infinities are replaced

    def __call__(self, obs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arranged = dict(obs)
        for key in self.axes.keys() & obs.keys():
            arranged[key] = channels_last(obs[key], self.axes[key])
        for key in self.capped:
            if key in obs and (infinite := np.isinf(arranged[key])).any():
                arranged[key] = np.where(infinite, np.sign(arranged[key]) * FAR, arranged[key])
        return arranged


def channels_last(images: np.ndarray, axes: str) -> np.ndarray:
    if axes == "HW":
        return images[..., None]
    if axes == "CHW":  # plane by plane: far faster than a copy of the transposed view
        return np.stack([images[:, channel] for channel in range(images.shape[1])], -1)
    if axes == "SHWC":
        return np.concatenate([images[:, frame] for frame in range(images.shape[1])], -1)
    return images
