"""Turns a stored leaf into the floats that an encoder takes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.data.moments import AllReduce, Moments
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.processes import hardware

CLIP = 10.0
_MOST_VALUES = 2**18  # that one batch adds to the statistics
_SETTLED = 2**15  # rows, after which a sample of each batch is enough
_FAR = 256  # deviations from zero, beyond which float32 keeps too little of a reading
# The scale of an entry that is ignored. It is not 0, so that an infinite reading still ends at the clip.
_IGNORED = 1e-30
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_FADE = 0.25  # the fraction of all rows that must lie after an entry's first change, for it to have its full weight
_RECENT = 0.5  # the fraction of all rows after which a first change is a recent one
_STEADINESS_FIELDS = ("usual", "steady_rows", "changed_rows")


class Input(nn.Module):
    """Casts what is not normalised, and multiplies it by a fixed factor."""

    def __init__(self, leaf: Leaf, factor: float = 1.0) -> None:
        super().__init__()
        self.shape = leaf.shape or (1,)
        self.factor = factor
        self._any_length = leaf.is_padded

    @property
    def is_silent(self) -> bool:
        """Says whether it gives only zeros for now, whatever it is given."""
        return False

    def forward(self, x: Tensor) -> Tensor:
        x = (x if self._any_length else x.reshape(-1, *self.shape)).float()
        return x if self.factor == 1 else x * self.factor

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        """Takes in the rows of `values` [T, B, ...] where `counted` [T, B] is set."""


class Normalised(Input):
    """Standardises each entry by its running mean and deviation.

    A dtype that is finer than float32 has an `origin`, which is subtracted before the values are cut to float32. It is
    0 but for entries that lie far from zero, and `mean` is measured from it.
    """

    limit = CLIP  # of the results' size
    origin: Tensor | None
    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf, follows_steadiness: bool = True) -> None:
        super().__init__(leaf)
        self._leaf = leaf
        self.moments = Moments(int(np.prod(self.shape)))
        self._steadiness = Steadiness(len(self.moments.mean) if follows_steadiness else 0, leaf.dtype)
        self._least_variance = _IGNORED**2  # so that the scale fits in float32
        # Apple's GPUs have no float64, so no buffer has that dtype.
        origin = torch.zeros(self.shape, dtype=torch.float32 if leaf.dtype.kind == "f" else torch.int64)
        self.register_buffer("origin", origin if leaf.is_finer_than_float32 else None, persistent=False)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("scale", torch.ones(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.shape)
        if self.origin is not None:
            x = (x if x.is_floating_point() else x.long()) - self.origin
        return (x.float() - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        size = math.prod(self._leaf.shape)
        rows = _thinned(np.flatnonzero(as_array(counted)), max(4, _MOST_VALUES // size), self.moments.count)
        sample = rows if self.moments.count < _SETTLED else _thinned(rows, 256, self.moments.count)
        # The sample stands for all the rows, or the run's first batches would outweigh the later ones.
        self._add(as_array(values.reshape(-1, size)[sample]), all_reduce, len(rows) / max(1, len(sample)))

    def _add(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        if rows.dtype.kind == "f" and np.isinf(rows).any():
            rows = _finite_only(rows, self.moments.mean)
        self.moments.add(rows, all_reduce, weight)
        if self.moments.count:
            self._follow(rows, all_reduce, weight)

    def _follow(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        """Moves the buffers to the statistics, which have just taken in `rows`."""
        self._steadiness.add(rows, self.moments, all_reduce, weight)
        scale = self._scale()
        mean = self.moments.mean
        _assign(self.scale, scale)
        self._centre(mean, np.where(np.abs(mean) * scale > _FAR, mean, 0))

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the variance and the damping for each entry of `scale`."""
        return self.moments.variance, self._steadiness.damping(self.moments.count)

    def _scale(self) -> np.ndarray:
        variance, damping = self._spread()
        scale = damping * np.where(variance > 0, np.maximum(variance, self._least_variance) ** -0.5, CLIP)
        # A step of 1 in a count that seldom changes should not be blown up.
        return np.maximum(scale if self._leaf.dtype.kind == "f" else np.minimum(scale, 2), _IGNORED)

    def _centre(self, mean: np.ndarray, origin: np.ndarray) -> None:
        """Splits `mean` into as much of `origin` as that buffer can hold, and the rest."""
        if self.origin is not None:
            held = origin.astype(np.float32 if self.origin.is_floating_point() else np.int64)
            _assign(self.origin, held)
            mean = mean - held
        _assign(self.mean, mean)

    def get_extra_state(self) -> dict[str, object]:
        state = self.moments.state() | self._steadiness.state() | {"least_variance": self._least_variance}
        if self.origin is not None and self.origin.any():
            state["origin"] = as_array(self.origin).astype(float).tobytes()
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.moments.restore(state)
        self._steadiness.restore(state)
        self._least_variance = state["least_variance"]
        origin = np.frombuffer(state["origin"]) if "origin" in state else np.zeros(self.mean.numel())
        self._centre(origin + as_array(self.mean).ravel(), origin)


def _finite_only(rows: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Fills each column with its finite values, repeated, so that infinite readings do not move its statistics."""
    finite = np.isfinite(rows)
    counts = finite.sum(0)
    order = np.take_along_axis(np.argsort(~finite, 0, kind="stable"), np.arange(len(rows))[:, None] % counts.clip(1), 0)
    return np.where(counts > 0, np.take_along_axis(rows, order, 0), fallback)


def _thinned(rows: np.ndarray, most: int, start: float) -> np.ndarray:
    """Samples about `most` rows evenly. A stride could keep to some envs or agents, and miss how the others differ."""
    if len(rows) < 2 * most:
        return rows
    return rows[((start + np.arange(most)) * _GOLDEN_RATIO % 1 * len(rows)).astype(int)]


def _assign(buffer: Tensor, values: np.ndarray) -> None:
    dtype = np.float32 if buffer.is_floating_point() else np.int64
    buffer.copy_(hardware.tensor(np.array(values, dtype).reshape(buffer.shape), buffer.device))


class Steadiness:
    """Keeps a normaliser from blowing up readings that have been steady, whose weights have learned nothing yet.

    It follows the entries that did not vary in the first batch. Rounding in their `dtype` is no variation.
    """

    def __init__(self, size: int, dtype: np.dtype) -> None:
        # A float64 is centred on the sum of two float32s, which resolves 48 bits.
        self._resolution = max(float(np.finfo(dtype).eps), 2.0**-48) if dtype.kind == "f" else 2.0**-53
        self._begun = False
        self.usual = np.zeros(size)  # the value that each kept
        self.steady_rows = np.zeros(size)  # for how many rows it kept it
        self.changed_rows = np.zeros(size)  # in how many it has had another since

    def add(self, rows: np.ndarray, moments: Moments, all_reduce: AllReduce, weight: float) -> None:
        """Takes in `rows` [N, size], which `moments` already has. All ranks call this together."""
        first, followed = not self._begun, self.steady_rows > 0
        self._begun = True
        if not (first or followed.any()):
            return
        steady = (first | followed) & (np.sqrt(moments.variance) <= self._resolution * np.abs(moments.mean))
        self.usual[steady], self.steady_rows[steady] = moments.mean[steady], moments.count
        if (changing := followed & ~steady).any():
            usual = self.usual[changing]
            changed = np.abs(rows[:, changing] - usual) > self._resolution * np.abs(usual)
            self.changed_rows[changing] += all_reduce(weight * changed.sum(0, dtype=float))

    def damping(self, count: float) -> np.ndarray:
        """Returns what each standardised entry is multiplied by after `count` rows, from 0 to 1.

        A steady entry gets 0, and fades in once it changes. A change that has been seen n times is at most n in size.

        Entries that rested at 0 are like the cells of a sparse board, where each first sight is worth learning from.
        They count in full once they have changed. While new ones keep turning up, so do those that are yet to.
        """
        followed = self.steady_rows > 0
        if not followed.any():
            return np.ones_like(self.usual)
        age = (1 - self.steady_rows / count) / _FADE
        familiarity = self.changed_rows * np.sqrt(self.changed_rows / count)  # standardised, its size is sqrt(count/n)
        cells, changed = self.usual == 0, self.changed_rows > 0
        discovering = (cells & changed & (self.steady_rows >= _RECENT * count)).any()
        return np.where(~followed | cells & (changed | discovering), 1, np.minimum(age, familiarity).clip(0, 1))

    def state(self) -> dict[str, bytes]:
        return {name: getattr(self, name).tobytes() for name in _STEADINESS_FIELDS} if self.steady_rows.any() else {}

    def restore(self, state: Mapping[str, bytes]) -> None:
        for name in _STEADINESS_FIELDS:
            setattr(self, name, np.frombuffer(state[name]).copy() if name in state else np.zeros_like(self.usual))
