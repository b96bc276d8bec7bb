"""Turns a stored leaf into the floats that an encoder takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner import hardware
from actorlearner.moments import AllReduce, Moments
from actorlearner.spaces.observations import Leaf

CLIP = 10.0
# Screens are mostly a still background, whose deviation says little about what moves on it.
_SCREEN_SCALE = 1 / 32
_MOST_VALUES = 2**18  # that one batch adds to the statistics
_SETTLED = 2**15  # rows, after which a sample of each batch is enough


class Input(nn.Module):
    """Casts booleans, and whatever is not normalised."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape or (1,)
        self.is_screen = leaf.is_screen and leaf.dtype == np.uint8
        self.factor = 1 / 255 if self.is_screen else 1.0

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
    """Subtracts each entry's running mean. Vectors are then scaled entry by entry, and images by one factor."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._leaf = leaf
        self.factor = _SCREEN_SCALE if self.is_screen else 1.0
        self.moments = Moments(int(np.prod(self.shape)))
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer("scale", torch.full(() if leaf.axes else self.shape, self.factor))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_screen:
            dtype = hardware.autocast_dtype(x.device.type)
            return x.to(dtype).sub_(self.mean.to(dtype)).mul_(self.factor)
        return (x.reshape(-1, *self.shape).float() - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        size = len(self.moments.mean)
        rows = _thinned(np.flatnonzero(counted), max(4, _MOST_VALUES // size))
        sample = rows if self.moments.count < _SETTLED else _thinned(rows, 256)
        # The sample stands for all the rows, or the run's first batches would outweigh the later ones.
        self.moments.add(values.reshape(-1, size).take(sample, 0), all_reduce, len(rows) / max(1, len(sample)))
        if not self.moments.count:
            return
        _assign(self.mean, self.moments.mean)
        if not self.is_screen:
            variance = self.moments.variance.mean() if self._leaf.axes else self.moments.variance
            # A count or a flag that seldom changes should not be blown up.
            floor = 1e-8 if self._leaf.dtype.kind == "f" else 0.25
            _assign(self.scale, 1 / np.sqrt(np.maximum(variance, floor)))

    def get_extra_state(self) -> dict[str, Any]:
        return self.moments.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.moments.restore(state)


def input_for(leaf: Leaf, normalise: bool) -> Input:
    if leaf.sizes:
        return OneHot(leaf)
    return Normalised(leaf) if normalise and leaf.dtype != bool else Input(leaf)


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    """Samples rows by an odd stride, so that the sample does not keep to a few columns."""
    return rows[:: (len(rows) // most) | 1]


def _assign(buffer: Tensor, values: Any) -> None:
    host = torch.from_numpy(np.array(values, np.float32).reshape(buffer.shape))
    buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=buffer.is_cuda)
