"""Keeps actions as two flat arrays: `discrete` [N, D] of indices and `continuous` [N, C], bounded by -1 and 1."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, TypedDict

import numpy as np
from gymnasium import Space, spaces

from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import HUGE, Path, spell, walk
from actorlearner.errors import EnvFault, UsageError

_INFINITE = 1e30  # envs also write the largest float for a bound that they lack


class Scales(TypedDict):
    """Says for each continuous value what 0 and 1 stand for in the env's units, and whether its bounds gave that."""

    centre: list[float]
    half_range: list[float]
    bounded: list[bool]


class Actions:
    def __init__(self, space: Space, scales: Scales | None = None, any_finite_bound: bool = False) -> None:
        """Takes a saved policy's `scales`, or decides them. A huge bound stands for none, unless `any_finite_bound`."""
        self.space = space
        self.parts: dict[Path, Any] = dict(walk(space, declared=True))  # the spaces that are not nested
        boxes = [part for part in self.parts.values() if isinstance(part, spaces.Box)]
        low = np.concatenate([[], *(box.low.ravel() for box in boxes)], dtype=float)
        high = np.concatenate([[], *(box.high.ravel() for box in boxes)], dtype=float)
        self.scales = scales or _scales(low, high, any_finite_bound)
        self.unbounded = bool((np.abs([low, high]) >= _INFINITE).any())  # whether a value has an infinite bound
        self.sizes: list[int] = []  # of each discrete choice
        self.continuous = 0
        self.columns: dict[Path, slice] = {}  # of each part, in `discrete` or in `continuous`
        self.affine: dict[Path, tuple[np.ndarray, np.ndarray]] = {}  # each Box's centre and half range
        for path, part in self.parts.items():
            if isinstance(part, spaces.Box):
                self._add_box(path, part)
                continue
            if isinstance(part, spaces.Discrete):
                sizes = [int(part.n)]
            elif isinstance(part, spaces.MultiDiscrete):
                sizes = part.nvec.ravel().tolist()
            elif isinstance(part, spaces.MultiBinary):
                sizes = [2] * int(np.prod(part.shape))
            else:
                raise UsageError(
                    f"{spell('action', path)} is a {type(part).__name__} space, which is not supported. "
                    "Use Discrete, MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
                )
            self.columns[path] = slice(len(self.sizes), len(self.sizes) + len(sizes))
            self.sizes += sizes
        ends = np.cumsum(self.sizes, dtype=int).tolist()
        # Where each discrete choice lies among a network's outputs. The continuous means follow them.
        self.choices = [slice(end - size, end) for size, end in zip(self.sizes, ends, strict=True)]
        self.logits = sum(self.sizes)
        self.outputs = self.logits + self.continuous
        if not self.outputs:
            raise UsageError(f"the action space {space} is empty.")

    def _add_box(self, path: Path, box: spaces.Box) -> None:
        own = self.columns[path] = slice(self.continuous, self.continuous + box.low.size)
        centre = np.reshape(self.scales["centre"][own], box.shape)
        self.affine[path] = centre, np.reshape(self.scales["half_range"][own], box.shape)
        self.continuous = own.stop

    def explain(self) -> Iterator[str]:
        """Yields a line for each part, which says how it is drawn."""
        for path, columns in self.columns.items():
            count = columns.stop - columns.start
            if path not in self.affine:
                sizes = ", ".join(map(str, dict.fromkeys(self.sizes[columns])))
                yield f"{spell('action', path)}: {count} discrete choice{'s' * (count > 1)} of {sizes} values"
                continue
            free = count - sum(self.scales["bounded"][columns])
            scale = (
                f"{free} of them " * (free < count)
                + f"not scaled, since a bound of {HUGE + 1:,} or more stands for none"
            )
            scale = scale if free else "scaled to the bounds"
            yield f"{spell('action', path)}: {count} continuous value{'s' * (count > 1)}, {scale}"

    @property
    def indices(self) -> dict[str, int]:
        """Returns the number of each discrete choice that could be an index, by the name that --picks gives it."""
        found = {}
        for path, part in self.parts.items():
            columns = range(self.columns[path].start, self.columns[path].stop)
            if isinstance(part, spaces.Discrete):
                found["/".join(map(str, path)) or "action"] = columns[0]
            elif isinstance(part, spaces.MultiDiscrete):
                found |= {"/".join(map(str, (*path, entry))): choice for entry, choice in enumerate(columns)}
        return found

    def resized(self, sizes: Mapping[int, int]) -> "Actions":
        """Returns the same actions, but for the `sizes` of some of those choices."""
        changed = [sizes.get(choice, size) for choice, size in enumerate(self.sizes)]

        def space_at(path: Path, space: Any) -> Space:
            if isinstance(space, spaces.Dict):
                return spaces.Dict([(key, space_at((*path, key), part)) for key, part in space.items()])
            if isinstance(space, spaces.Tuple):
                return spaces.Tuple([space_at((*path, index), part) for index, part in enumerate(space)])
            if path in self.affine or (own := changed[self.columns[path]]) == self.sizes[self.columns[path]]:
                return space
            if isinstance(space, spaces.Discrete):
                return spaces.Discrete(own[0], start=space.start)
            return spaces.MultiDiscrete(np.reshape(own, space.shape), start=space.start)

        return Actions(space_at((), self.space), self.scales)

    def is_legal(self, actions: Mapping[str, np.ndarray], masks: np.ndarray) -> np.ndarray:
        """Says which of some flat actions, with any leading axes, their masks allow."""
        logits = actions["discrete"] + [choice.start for choice in self.choices]
        return np.asarray(np.take_along_axis(masks, logits, -1).all(-1))

    def layout(self) -> dict[str, tuple[int, np.dtype]]:
        """Returns the width and dtype of each array that is in use."""
        arrays = [("discrete", len(self.sizes), "int64"), ("continuous", self.continuous, "float32")]
        return {name: (width, np.dtype(dtype)) for name, width, dtype in arrays if width}

    def nest(self, value_of: Callable[[Path], object], space: Any, path: Path = ()) -> object:
        """Returns the value of each part of `space`, which lies at `path`, in dicts and tuples like its own."""
        if path in self.parts:
            return value_of(path)
        if isinstance(space, spaces.Dict):
            return {key: self.nest(value_of, part, (*path, key)) for key, part in space.items()}
        return tuple(self.nest(value_of, part, (*path, index)) for index, part in enumerate(space))

    def for_env(self, actions: Mapping[str, np.ndarray]) -> Any:
        """Returns a batch of actions inside the space, nested as Gymnasium's vector envs take them."""
        return self.nest(lambda path: self._part_for_env(path, actions), self.space)

    def _part_for_env(self, path: Path, actions: Mapping[str, np.ndarray]) -> np.ndarray:
        space = self.parts[path]
        if path not in self.affine:
            chosen = actions["discrete"][:, self.columns[path]].reshape(-1, *space.shape)
            return (chosen + getattr(space, "start", 0)).astype(space.dtype, copy=False)
        centre, half_range = self.affine[path]
        values = centre + half_range * actions["continuous"][:, self.columns[path]].reshape(-1, *space.shape)
        if space.dtype.kind != "f":
            values = values.round()
        return values.clip(space.low, space.high).astype(space.dtype)

    def from_env(self, actions: Any, count: int) -> dict[str, np.ndarray]:
        """Undoes `for_env`, for `count` actions. Continuous ones are not clipped."""
        flat = {name: np.zeros((count, width), dtype) for name, (width, dtype) in self.layout().items()}
        for path, space in self.parts.items():
            name, columns, shape = spell("action", path), self.columns[path], (count, *space.shape)
            try:
                values = as_array(reduce(getitem, path, actions)).astype(float).reshape(shape)
            except (LookupError, TypeError, ValueError):
                raise EnvFault(f"{name} must have the shape {shape}, with a row for each observation.") from None
            if path in self.affine:
                centre, half_range = self.affine[path]
                flat["continuous"][:, columns] = ((values - centre) / half_range.clip(1e-30)).reshape(count, -1)
                continue
            index = (values - getattr(space, "start", 0)).reshape(count, -1)
            if ((index < 0) | (index >= self.sizes[columns]) | (index != index.round())).any():
                raise EnvFault(f"{name} lies outside its space, {space}.")
            flat["discrete"][:, columns] = index
        return flat

    @property
    def log_volume(self) -> float:
        """Returns by how much a log-density is lower in the env's units than between -1 and 1."""
        return sum(float(np.log(half[half > 0]).sum()) for _, half in self.affine.values())

    def flat_mask(self, mask: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Returns a mask as one bool for each logit. It may come flat, or in one piece for each part of the action."""
        if type(mask) is np.ndarray and mask.shape == (*batch, self.logits):  # as nearly all are, at each step
            return _as_flags(mask)
        if isinstance(mask, Mapping):
            if not isinstance(self.space, spaces.Dict) or not mask.keys() & self.space.keys():
                raise EnvFault(f"the action mask has the keys {list(mask)}, which {self.space} has not.")
            mask = tuple(self._pieces(mask, batch))
        if isinstance(mask, tuple) or (isinstance(mask, list) and not batch and mask and np.ndim(mask[0])):
            flat = np.concatenate([as_array(part).reshape(*batch, -1) for part in mask if part is not None], axis=-1)
        else:
            flat = as_array(mask).reshape(*batch, -1)
        if flat.shape[-1] != self.logits:
            raise EnvFault(f"the action mask has {flat.shape[-1]} entries, but {self.space} needs {self.logits}.")
        return _as_flags(flat)

    def _pieces(self, mask: Any, batch: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Yields a nested mask's pieces in the order of the space. A part that the mask lacks is all legal."""
        for path, columns in self.columns.items():
            if path not in self.affine:
                piece = mask
                for key in path:
                    piece = piece.get(key) if isinstance(piece, Mapping) else None if piece is None else piece[key]
                parts = piece if isinstance(piece, tuple) else [piece]
                yield from [np.ones((*batch, sum(self.sizes[columns])), bool)] if piece is None else parts

    def random(self, count: int, masks: np.ndarray | None, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draws `count` actions uniformly from the legal ones."""
        scores = rng.random((count, self.logits)) + (0 if masks is None else masks)
        discrete = np.array([scores[:, choice].argmax(1) for choice in self.choices]).T
        return {"discrete": discrete, "continuous": rng.uniform(-1, 1, (count, self.continuous))}

    def nothing_legal(self, masks: np.ndarray) -> np.ndarray:
        """Returns [N]: whether some choice has no legal value."""
        return ~np.all([masks[:, choice].any(axis=1) for choice in self.choices], axis=0)


def _scales(low: np.ndarray, high: np.ndarray, any_finite_bound: bool) -> Scales:
    """Maps -1 and 1 to the bounds. A value without two real bounds keeps its own units, and starts near zero."""
    start = np.clip(0.0, low, high)
    reach = np.maximum(np.abs(low), np.abs(high))
    with np.errstate(invalid="ignore", over="ignore"):
        if any_finite_bound:
            bounded = reach < _INFINITE
        else:
            bounded = reach < np.maximum(HUGE, 1000 * np.abs(start))  # 1e6 to 2e6 is far from zero, but real
            start = np.clip(0.0, low + 1, high - 1)  # at the bound itself, half of all draws would be clipped
        centre = np.where(bounded, (low + high) / 2, start)
        half_range = np.where(bounded, (high - low) / 2, 1.0)
    return Scales(centre=centre.tolist(), half_range=half_range.tolist(), bounded=bounded.tolist())


def _as_flags(mask: np.ndarray) -> np.ndarray:
    if mask.dtype.kind == "f" and np.isnan(mask).any():
        raise EnvFault("the action mask holds NaN.")
    return mask.astype(bool)


def one_of(batch: Any, index: int) -> Any:
    """Returns one env's part of a nested batch."""
    if isinstance(batch, dict):
        return {key: one_of(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(one_of(part, index) for part in batch)
    return batch[index]
