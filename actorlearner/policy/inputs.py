"""Turns a stored leaf into the floats that an encoder takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.moments import Moments, Total
from actorlearner.spaces.observations import Leaf

Writer = Callable[[np.ndarray], object]
CLIP = 10.0
# Screens are mostly a still background, whose deviation says little about what moves on it.
_SCREEN_SCALE = 1 / 32
_MOST_VALUES = 2**18  # that one batch adds to the statistics
_SETTLED = 2**15  # rows, after which a sample of each batch is enough


class Input(nn.Module):
    """Booleans, and whatever is not normalised."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.shape = leaf.shape or (1,)
        self._factor = 1 / 255 if leaf.is_screen and leaf.dtype == np.uint8 else 1.0

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.shape).float()
        return x if self._factor == 1 else x * self._factor

    def writer(self, out: np.ndarray) -> Writer:
        """`forward` in NumPy, flat and transposed: from [entries, N] into `out` [features, N]."""
        return lambda x: np.multiply(x, np.float32(self._factor), out=out)

    def offset_and_factor(self) -> tuple[Tensor | None, float]:
        """What `forward` takes from a screen of bytes, and then multiplies it by."""
        return None, self._factor

    def observe(self, values: np.ndarray, counted: np.ndarray, total: Total) -> None:
        """Takes in the rows of `values` [T, B, ...] where `counted` [T, B] is set."""


class OneHot(Input):
    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.shape = (sum(leaf.sizes),)
        self._offsets = np.cumsum((0, *leaf.sizes[:-1])) - np.array(leaf.starts)
        self.register_buffer("offsets", torch.tensor(self._offsets), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(len(x), -1).long() + self.offsets
        return torch.zeros(len(x), *self.shape, device=x.device).scatter_(1, index, 1.0)

    def writer(self, out: np.ndarray) -> Writer:
        def write(x: np.ndarray) -> None:
            out[:] = 0
            out[x.astype(np.int64) + self._offsets[:, None], np.arange(x.shape[1])] = 1

        return write


class Normalised(Input):
    """Each entry less its running mean. Vectors are then scaled entry by entry, and images by one factor."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._leaf, self._screen = leaf, leaf.is_screen and leaf.dtype == np.uint8
        self.moments = Moments(int(np.prod(self.shape)))
        self.register_buffer("mean", torch.zeros(self.shape))
        self.register_buffer(
            "scale", torch.ones(() if leaf.axes else self.shape) * (_SCREEN_SCALE if self._screen else 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self._screen:
            device = x.device.type
            dtype = (
                torch.get_autocast_dtype(device)
                if device != "meta" and torch.is_autocast_enabled(device)
                else torch.float32
            )
            return x.to(dtype).sub_(self.mean.to(dtype)).mul_(_SCREEN_SCALE)
        return (x.reshape(-1, *self.shape).float() - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def writer(self, out: np.ndarray) -> Writer:
        mean, scale = (each.numpy().reshape(-1, 1) for each in (self.mean, self.scale))

        def write(x: np.ndarray) -> None:
            np.multiply(np.subtract(x, mean, out=out, dtype=np.float32), scale, out=out)
            if not self._screen:
                out.clip(-CLIP, CLIP, out=out)

        return write

    def offset_and_factor(self) -> tuple[Tensor | None, float]:
        return self.mean, _SCREEN_SCALE

    def observe(self, values: np.ndarray, counted: np.ndarray, total: Total) -> None:
        size = len(self.moments.mean)
        rows = _thinned(np.flatnonzero(counted), max(4, _MOST_VALUES // size))
        sample = rows if self.moments.count < _SETTLED else _thinned(rows, 256)
        # The sample stands for all the rows, or the run's first batches would outweigh the later ones.
        self.moments.add(values.reshape(-1, size).take(sample, 0), total, len(rows) / max(1, len(sample)))
        if not self.moments.count:
            return
        _assign(self.mean, self.moments.mean)
        if not self._screen:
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
    """By an odd stride, so that it does not keep to a few columns."""
    return rows[:: (len(rows) // most) | 1]


def _assign(buffer: Tensor, values: Any) -> None:
    host = torch.from_numpy(np.array(values, np.float32).reshape(buffer.shape))
    buffer.copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=buffer.is_cuda)
