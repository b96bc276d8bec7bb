"""Turns a stored leaf into the floats that an encoder takes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner import hardware
from actorlearner.moments import AllReduce, Moments
from actorlearner.spaces.conversion import as_array
from actorlearner.spaces.observations import SCREEN_DEVIATION, Leaf, SequenceLeaf

CLIP = 10.0
_MOST_VALUES = 2**18  # that one batch adds to the statistics
_SETTLED = 2**15  # rows, after which a sample of each batch is enough


class Input(nn.Module):
    """Casts what is not normalised, and scales an image by its declared bounds."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape or (1,)
        self.is_screen = leaf.is_byte_screen
        self.factor = 1 / leaf.peak

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.shape).float()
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
    """Subtracts each entry's running mean. Tables are then scaled entry by entry, and images by channel or whole."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._leaf = leaf
        self.factor = 1 / (leaf.peak * SCREEN_DEVIATION) if self.is_screen else 1.0
        # The channels of a float image may have unlike units, such as colour and depth.
        self._by_channel = leaf.axes and leaf.dtype.kind == "f" and leaf.rules > 1
        self.moments = Moments(int(np.prod(self.shape)))
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("scale", torch.full(() if leaf.axes and not self._by_channel else self.shape, self.factor))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_screen:
            dtype = hardware.autocast_dtype(x.device.type)
            return x.to(dtype).sub_(self.mean.to(dtype)).mul_(self.factor)
        return (x.reshape(-1, *self.shape).float() - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        size = math.prod(self._leaf.shape)
        rows = _thinned(np.flatnonzero(as_array(counted)), max(4, _MOST_VALUES // size))
        sample = rows if self.moments.count < _SETTLED else _thinned(rows, 256)
        # The sample stands for all the rows, or the run's first batches would outweigh the later ones.
        self._add(as_array(values.reshape(-1, size)[sample]), all_reduce, len(rows) / max(1, len(sample)))

    def _add(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        if rows.dtype.kind == "f" and np.isinf(rows).any():
            rows = _finite_only(rows, self.moments.mean)
        self.moments.add(rows, all_reduce, weight)
        if not self.moments.count:
            return
        _assign(self.mean, self.moments.mean)
        if self.is_screen:
            return
        variance: Any = self.moments.variance
        if self._by_channel:
            variance = np.broadcast_to(variance.reshape(-1, self.shape[-1]).mean(0), self.shape)
        elif self._leaf.axes:
            variance = variance.mean()
        # A count that seldom changes should not be blown up.
        floor = 1e-8 if self._leaf.dtype.kind == "f" else 0.25
        _assign(self.scale, 1 / np.sqrt(np.maximum(variance, floor)))

    def get_extra_state(self) -> dict[str, Any]:
        return self.moments.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.moments.restore(state)


class NormalisedEntities(Normalised):
    """Standardises each feature over all entities, wherever they stand. Flags, categories and padding stay as given."""

    as_given: Tensor

    def __init__(self, leaf: SequenceLeaf) -> None:
        super().__init__(replace(leaf, shape=leaf.shape[1:]))
        self._leaf = leaf
        as_given = leaf.by_column(lambda part: not part.is_normalised(True), True)
        self.register_buffer("as_given", torch.tensor(as_given), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.as_given | (x[..., -1:] == 0), x, super().forward(x).view_as(x))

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


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """Samples rows by an odd stride, so that the sample does not keep to a few columns."""
    return rows[:: (len(rows) // most) | 1]


def _assign(buffer: Tensor, values: Any) -> None:
    buffer.copy_(hardware.tensor(np.array(values, np.float32).reshape(buffer.shape), buffer.device))
