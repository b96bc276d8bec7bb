"""Convolves only where a screen has changed. Most of a game's picture stands still, and so do the features above it.

The results are those of the plain convolutions, up to rounding. Where too much moves, the plain ones take over.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.fast.native_network import ACTIVATIONS
from actorlearner.policy.encoders import CNN
from actorlearner.policy.normalisers import Input
from actorlearner.policy.policy import Cache
from actorlearner.processes import hardware

MOST_CHANGED = 0.7  # the fraction of a layer's places above which the plain convolution is faster


@dataclass
class Screens:
    """Holds bytes that are not normalised yet, so that only the patches which are needed have to be."""

    pixels: Tensor  # [T * B, H, W, C]
    width: int  # B: how many rows back the same env's last screen is
    normalise: Input
    cache: Cache | None  # where an actor keeps its last step's features


class Windows:
    """Knows which places of its input an unpadded convolution reads for each place of its output."""

    def __init__(self, sides: Sequence[int], layer: nn.Conv2d, entries: int = 1) -> None:
        """`entries` is the size of one place in what `reach` is given."""
        rows, columns = (
            np.arange(0, side - kernel + 1, stride)[:, None] + np.arange(kernel)
            for side, kernel, stride in zip(sides, layer.kernel_size, layer.stride, strict=True)
        )
        self.sides = len(rows), len(columns)
        self.places = (rows[:, None, :, None] * sides[1] + columns[:, None]).reshape(math.prod(self.sides), -1)
        self._down = np.eye(sides[0], dtype=np.float32)[rows].sum(1)
        self._across = np.eye(sides[1], dtype=np.float32)[columns].sum(1).T.repeat(entries, 0)

    def reach(self, changed: np.ndarray) -> np.ndarray:
        """Maps the input's changed places to the output's, [N, places]."""
        across = changed.reshape(-1, len(self._across)).astype(np.float32) @ self._across
        return (self._down @ across.reshape(len(changed), -1, self.sides[1])).reshape(len(changed), -1) > 0


class ChangedPatchConv:
    """Stands in for a CNN, in whose first layers convolutions and activations take turns."""

    def __init__(self, shape: Sequence[int], cnn: CNN) -> None:
        self._cnn = cnn
        self._stack = cnn.convolutions
        self._convolutions: list[nn.Conv2d] = []
        self._windows: list[Windows] = []
        self._word = np.dtype(f"u{math.gcd(shape[2], 8)}")  # a pixel is compared in as few pieces as can be
        sides, entries = shape[:2], shape[2] // self._word.itemsize
        for layer, activation in list(pairwise(self._stack))[::2]:
            if type(layer) is not nn.Conv2d or any(layer.padding) or type(activation) not in ACTIVATIONS:
                break
            self._convolutions.append(layer)
            self._windows.append(Windows(sides, layer, entries))
            sides, entries = self._windows[-1].sides, 1

    def __bool__(self) -> bool:
        return bool(self._windows)

    def __call__(self, screens: Screens) -> Tensor | None:
        """Returns the CNN's features, or None if so much has changed that torch's convolutions are faster."""
        pixels = screens.pixels.contiguous().numpy()
        words = pixels.reshape(len(pixels), -1).view(self._word)
        features, depth = self._along_time(screens, pixels, words)
        if features is None:
            return None
        x = features.view(len(pixels), *self._windows[depth - 1].sides, -1).permute(0, 3, 1, 2)
        for layer in list(self._stack)[2 * depth :]:
            x = layer(x)
        return self._cnn.dense(x.permute(0, 2, 3, 1).flatten(1))

    def _along_time(self, screens: Screens, pixels: np.ndarray, words: np.ndarray) -> tuple[Tensor | None, int]:
        """Lets each screen borrow from the same env's last one, or at first from its neighbour."""
        width, changed = screens.width, np.ones(words.shape, bool)
        np.not_equal(words[1:width], words[: width - 1], out=changed[1:width])
        np.not_equal(words[width:], words[:-width], out=changed[width:])
        table = torch.empty(0)  # the distinct features
        rows = np.empty((0, 0), np.int64)  # for each place of each screen, its row of the table
        depth = 0
        for windows in self._windows:
            if (changed := windows.reach(changed)).mean() > MOST_CHANGED:
                break
            which, where = np.divmod(_padded(new := np.flatnonzero(changed)), len(windows.places))
            if depth:
                patches = _Rows.apply(table, rows.take(windows.places[where] + rows.shape[1] * which[:, None]))
            else:
                patches = self._first_patches(screens, pixels, which, where)
            table, rows = self._layer(depth, patches), np.zeros(changed.shape, np.int64)
            rows.put(new, np.arange(len(new)))
            np.maximum.accumulate(rows[:width], out=rows[:width])
            for before, after in pairwise(rows.reshape(-1, width * rows.shape[1])):
                np.maximum(before, after, out=after)
            depth += 1
        return _Rows.apply(table, rows) if depth else None, depth

    def _first_patches(self, screens: Screens, pixels: np.ndarray, which: np.ndarray, where: np.ndarray) -> Tensor:
        layer, (rows, columns) = self._convolutions[0], np.divmod(where, self._windows[0].sides[1])
        offset, dtype = getattr(screens.normalise, "mean", None), hardware.autocast_dtype("cpu")
        patches = _rows(_patches(pixels, layer)[which, rows, columns], torch.uint8).to(dtype)
        if offset is not None:
            patches -= _rows(_patches(_bytes(offset.to(dtype))[None], layer)[0, rows, columns], dtype)
        return patches.mul_(screens.normalise.factor)

    def _layer(self, depth: int, patches: Tensor) -> Tensor:
        layer = self._convolutions[depth]
        weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
        return self._stack[2 * depth + 1](functional.linear(patches, weight, layer.bias))


def _padded(places: np.ndarray) -> np.ndarray:
    """Pads by at least one place, and in bf16 to one of a few lengths, since oneDNN keeps a kernel for each."""
    step = 1 << max(5, len(places).bit_length() - 4) if torch.is_autocast_enabled("cpu") else 1
    return np.concatenate([places, np.zeros(step - len(places) % step, places.dtype)])


def _bytes(tensor: Tensor) -> np.ndarray:
    """Views a tensor as bytes, since NumPy gathers rows faster than torch does, but has no bf16."""
    return tensor.detach().view(torch.uint8).numpy()


def _rows(data: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(data.view(np.uint8)).view(dtype).flatten(1)


def _take(table: Tensor, index: np.ndarray) -> Tensor:
    return _rows(_bytes(table).take(index, 0), table.dtype)


def _patches(images: np.ndarray, layer: nn.Conv2d) -> np.ndarray:
    """Returns a view [N, rows, columns, kernel height], whose items are whole lines of a patch, copied at once."""
    (count, height, width, _), (image, line, pixel, _) = images.shape, images.strides
    (tall, wide), (down, across) = layer.kernel_size, layer.stride
    shape = count, (height - tall) // down + 1, (width - wide) // across + 1, tall
    return np.ndarray(shape, f"V{wide * pixel}", images, 0, (image, down * line, across * pixel, line))


class _Rows(torch.autograd.Function):
    """Computes `table[index]`, flat for each row of `index`. Its backward pass takes half the time of torch's."""

    @staticmethod
    def forward(context: Any, table: Tensor, index: np.ndarray) -> Tensor:
        context.index, context.shape = index.ravel(), table.shape
        return _take(table, index)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        index, (rows, columns) = context.index, context.shape
        # NumPy sorts by radix only up to 16 bits.
        order = index.astype(np.uint16).argsort(kind="stable") if rows <= 2**16 else torch.from_numpy(index).argsort()
        ends = np.bincount(index + 1, minlength=rows + 1).cumsum()[:-1]
        summed = functional.embedding_bag(
            torch.as_tensor(order), gradient.reshape(-1, columns), torch.from_numpy(ends), mode="sum"
        )
        return summed, None
