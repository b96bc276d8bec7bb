"""Keeps an observation as a flat dict of arrays, one for each leaf of its space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces.conversion import as_array
from actorlearner.spaces.description import Path, spell, walk

MASK = "action_mask"
# The smallest side that the Nature CNN can take. Images below it are grids.
SCREEN_SIDE = 36


@dataclass(frozen=True)
class Leaf:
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

    @property
    def name(self) -> str:
        return spell("observation", self.path)

    @property
    def is_screen(self) -> bool:
        return self.axes is not None and min(self.shape[self.axes.index(side)] for side in "HW") >= SCREEN_SIDE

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
            if self.shape in ((), (1,)) and array.shape in (batch, (*batch, 1)):
                return array.reshape(batch + self.shape)
            raise EnvFault(f"{self.name} has shape {array.shape}, but its space says {batch + self.shape}.")
        if array.dtype.kind not in "biuf":
            raise EnvFault(f"{self.name} holds {array.dtype} values, but its space says {self.dtype}.")
        if array.dtype.kind == "f" and self.dtype.kind != "f" and (odd := array != array.round()).any():
            raise EnvFault(
                f"{self.name} holds {array[odd][0]}, but its space says {self.dtype}. Declare it as float32."
            )
        return array


def leaves_of(space: Space, frames: int) -> tuple[list[Leaf], list[str]]:
    """Returns the leaves that a network sees, and the names of the text entries that it does not."""
    leaves = []
    left_out = []
    for path, part in walk(space):
        if path[:1] == (MASK,):
            continue
        if isinstance(part, spaces.Text) or (part.shape is None and np.dtype(part.dtype or object).kind in "US"):
            left_out.append(spell("observation", path))
        elif 0 not in (leaf := _leaf(path, part, frames)).shape:
            leaves.append(leaf)
    if not leaves:
        raise UsageError(f"the observation space {space} has no numbers to learn from. Encode its text in a wrapper.")
    return leaves, left_out


def _leaf(path: Path, space: Space, frames: int) -> Leaf:
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise UsageError(
            f"{spell('observation', path)} is a {type(space).__name__} space, which is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )
    key = "/".join(map(str, path)) or "observation"
    dtype = np.dtype(space.dtype)
    shape = tuple(int(n) for n in space.shape or ())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return Leaf(key, shape, dtype, path, None, tuple(sizes.tolist()), tuple(np.ravel(space.start).tolist()))
    axes = image_axes(shape, dtype)
    return Leaf(key, shape, dtype, path, axes, frames=frames if axes else 1)


def image_axes(shape: Sequence[int], dtype: np.dtype) -> Any:
    if len(shape) == 2 and min(shape) >= (16 if dtype == np.uint8 else SCREEN_SIDE):
        return "HW"
    if len(shape) == 4 and min(shape[1:3]) >= 16:
        return "SHWC"
    if len(shape) != 3:
        return None
    first, middle, last = shape
    # Two equal sides are height and width. Otherwise the channels are the shorter end.
    channels_first = first != middle and (middle == last or first < last)
    if min((middle, last) if channels_first else (first, middle)) < 3:
        return None
    return "CHW" if channels_first else "HWC"
