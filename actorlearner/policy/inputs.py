"""Turns a stored leaf into the floats that an encoder takes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner import hardware
from actorlearner.moments import AllReduce, Moments
from actorlearner.policy.steadiness import Steadiness
from actorlearner.spaces.conversion import as_array
from actorlearner.spaces.observations import SCREEN_DEVIATION, Leaf, SequenceLeaf

CLIP = 10.0
_MOST_VALUES = 2**18  # that one batch adds to the statistics
_SETTLED = 2**15  # rows, after which a sample of each batch is enough
_FAR = 256  # deviations from zero, beyond which float32 keeps too little of a reading
# The scale of an entry that is ignored. It is not 0, so that an infinite reading still ends at the clip.
_IGNORED = 1e-30
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Input(nn.Module):
    """Casts what is not normalised, and scales an image by its declared bounds."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape or (1,)
        self.is_screen = leaf.is_byte_screen
        self.factor = 1 / leaf.peak
        self._any_length = isinstance(leaf, SequenceLeaf)

    def forward(self, x: Tensor) -> Tensor:
        x = (x if self._any_length else x.reshape(-1, *self.shape)).float()
        return x if self.factor == 1 else x * self.factor

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        """Takes in the rows of `values` [T, B, ...] where `counted` [T, B] is set."""


class OneHot(Input):
    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.sizes = leaf.sizes
        self.shape = (sum(leaf.sizes),)
        offsets = np.cumsum((0, *leaf.sizes[:-1])) - np.array(leaf.starts)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(x.shape[0], -1).long() + self.offsets
        return torch.zeros(x.shape[0], *self.shape, device=x.device).scatter_(1, index, 1.0)


class Normalised(Input):
    """Subtracts each entry's running mean. Tables are then scaled entry by entry, and images by channel or whole.

    A dtype that is finer than float32 has an `origin`, which is subtracted before the values are cut to float32. It is
    0 but for entries that lie far from zero, and `mean` is measured from it.
    """

    origin: Tensor | None
    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._leaf = leaf
        self.factor = 1 / (leaf.peak * SCREEN_DEVIATION) if self.is_screen else 1.0
        # The channels of a float image may have unlike units, such as colour and depth.
        self._by_channel = leaf.axes and leaf.dtype.kind == "f" and leaf.rules > 1
        self.moments = Moments(int(np.prod(self.shape)))
        self._steadiness = Steadiness(0 if self.is_screen else len(self.moments.mean), leaf.dtype)
        self._least_variance = _IGNORED**2  # so that the scale fits in float32
        # Apple's GPUs have no float64, so no buffer has that dtype.
        origin = torch.zeros(self.shape, dtype=torch.float32 if leaf.dtype.kind == "f" else torch.int64)
        self.register_buffer("origin", origin if leaf.is_finer_than_float32 else None, persistent=False)
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("scale", torch.full(() if leaf.axes and not self._by_channel else self.shape, self.factor))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_screen:
            dtype = hardware.autocast_dtype(x.device.type)
            return x.to(dtype).sub_(self.mean.to(dtype)).mul_(self.factor)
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
        if not self.moments.count:
            return
        if self.is_screen:
            _assign(self.mean, self.moments.mean)
            return
        self._steadiness.add(rows, self.moments, all_reduce, weight)
        scale, mean = self._scale(), self.moments.mean
        _assign(self.scale, scale)
        self._centre(mean, np.where(np.abs(mean) * scale > _FAR, mean, 0))

    def _scale(self) -> np.ndarray:
        """Returns the scale of each entry, or one for a whole image."""
        variance, damping = self.moments.variance, self._steadiness.damping(self.moments.count)
        if self._leaf.axes:
            channels = self.shape[-1] if self._by_channel else 1
            pixels = len(variance) // channels if self._by_channel else 1
            variance = np.tile(variance.reshape(-1, channels).mean(0), pixels)
            damping = np.tile(damping.reshape(-1, channels).max(0), pixels)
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

    def get_extra_state(self) -> dict[str, Any]:
        state = self.moments.state() | self._steadiness.state() | {"least_variance": self._least_variance}
        if self.origin is not None and self.origin.any():
            state["origin"] = as_array(self.origin).astype(float).tobytes()
        return state

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.moments.restore(state)
        self._steadiness.restore(state)
        # Statistics that were saved without it had this floor, and the network's weights are made for that scale.
        self._least_variance = state.get("least_variance", 1e-8)
        origin = np.frombuffer(state["origin"]) if "origin" in state else np.zeros(self.mean.numel())
        self._centre(origin + as_array(self.mean).ravel(), origin)


class NormalisedEntities(Normalised):
    """Standardises each feature over all entities, wherever they stand. Flags, categories and padding stay as given."""

    as_given: Tensor

    def __init__(self, leaf: SequenceLeaf) -> None:
        super().__init__(replace(leaf, shape=leaf.shape[1:]))
        self._leaf = leaf
        as_given = leaf.by_column(lambda part: not part.is_normalised(True), True)
        self.register_buffer("as_given", torch.tensor(as_given), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.as_given | (x[..., -1:] == 0), x.float(), super().forward(x).view_as(x))

    def _add(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        entities = rows.reshape(-1, *self.shape)
        super()._add(entities[entities[:, -1] > 0], all_reduce, weight)


def input_for(leaf: Leaf, normalise: bool) -> Input:
    if not leaf.is_normalised(normalise):
        return OneHot(leaf) if leaf.sizes else Input(leaf)
    return NormalisedEntities(leaf) if isinstance(leaf, SequenceLeaf) else Normalised(leaf)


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


def _assign(buffer: Tensor, values: Any) -> None:
    dtype = np.float32 if buffer.is_floating_point() else np.int64
    buffer.copy_(hardware.tensor(np.array(values, dtype).reshape(buffer.shape), buffer.device))
