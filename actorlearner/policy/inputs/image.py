"""Reads images, and tells them from tables by their dtype, bounds and shape together."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from torch import Tensor, nn

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.moments import AllReduce
from actorlearner.data.spaces.description import HUGE
from actorlearner.data.spaces.observations import SCREEN_SIDE, Axes, Leaf
from actorlearner.errors import UsageError
from actorlearner.policy.encoders import ACTIVATIONS, IMAGE_ENCODERS
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.normalisers import Input, Normalised
from actorlearner.processes import hardware

# A normalised screen of bytes is divided by this fraction of its range: by 32 where that is 255. Screens are mostly a
# still background, whose deviation says little about what moves on it.
_SCREEN_DEVIATION = 32 / 255
_USUAL_AXES: dict[int, Axes] = {2: "HW", 3: "HWC", 4: "SHWC"}


@dataclass(frozen=True, kw_only=True)
class Image(InputSpec):
    axes: Axes  # as the env gives them
    peak: float  # what its values are divided by to lie within -1 and 1
    # When that is done. Only once the transforms have run is it known whether they leave flags or a screen of bytes.
    scaled: Literal["unless flags", "always", "as a byte screen", "never"] = "unless flags"
    by_channel: bool = True  # whether floats, whose channels may be colour and depth, have a deviation for each
    pools: bool = True  # whether its CNN pools a large feature map

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        """Says whether an array that has an image's shape is one. In doubt it is not, since a table always learns."""
        if not (axes := image_axes(leaf)):
            return False
        if leaf.dtype in (bool, np.uint8):
            return True
        size = dict(zip(axes, leaf.shape, strict=True))
        side = min(size["H"], size["W"])
        span = float(leaf.high) - float(leaf.low) if np.ndim(leaf.low) == np.ndim(leaf.high) == 0 else np.inf
        # A depth camera, or a wrapper that normalises, declares no bounds.
        if side < SCREEN_SIDE:  # a board, or a small camera
            camera = size["H"] == size["W"] >= 16 and size.get("C") in (1, 3, 4)
            return camera or (span <= 255 and (leaf.dtype.kind != "f" or side >= 8))
        camera = size["H"] == size["W"] or (side >= 64 and size.get("C") in (1, 3, 4))
        return span < HUGE or camera

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        if not (axes := image_axes(leaf) or _USUAL_AXES.get(len(leaf.shape))):
            raise UsageError(f"{leaf.name} has shape {leaf.shape}, and an image has two to four axes.")
        return cls(leaf, normalise, leaf.holds_flags, axes=axes, peak=peak_of(leaf))

    def attached(self, frames: int) -> Self:
        return replace(self, leaf=replace(self.leaf, axes=self.axes, frames=frames, sizes=(), starts=()))

    def as_given(self) -> Self:
        return replace(self, normalise=False, scaled="never")

    @property
    def divisor(self) -> float:
        is_scaled = {"unless flags": not self.flags, "always": True, "as a byte screen": self.leaf.is_byte_screen}
        return self.peak if is_scaled.get(self.scaled) else 1.0

    def normaliser(self) -> Input:
        if not self.is_standardised:
            return Input(self.leaf, 1 / self.divisor)
        if self.leaf.is_byte_screen:
            return CentredScreen(self.leaf, 1 / (self.divisor * _SCREEN_DEVIATION))
        return NormalisedImage(self.leaf, self.by_channel and self.leaf.dtype.kind == "f")

    def encoder(self, choice: str, config: PolicyConfig) -> nn.Module | None:
        if choice == "mlp":
            return None
        if choice == "auto":
            choice = "nature" if self.leaf.is_screen else "grid"
        return IMAGE_ENCODERS[choice](self.leaf.shape, ACTIVATIONS[config.activation], self.pools)

    def explain(self) -> str:
        if self.is_standardised and self.leaf.is_byte_screen:
            return f"image, centred and scaled by 1/{self.divisor * _SCREEN_DEVIATION:.3g}"
        is_scaled = not self.is_standardised and self.divisor != 1
        return f"image, scaled by 1/{self.peak:g}" if is_scaled else f"image, {self.treatment}"


class NormalisedImage(Normalised):
    """Centres each pixel, and divides by one deviation for each channel, or by one for the whole image."""

    def __init__(self, leaf: Leaf, by_channel: bool) -> None:
        super().__init__(leaf)
        self._channels = leaf.shape[-1] if by_channel else 1
        self.scale = self.scale if by_channel else self.scale.new_ones(())

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        variance, damping = (each.reshape(-1, self._channels) for each in super()._spread())
        pixels = self.scale.numel() // self._channels
        return np.tile(variance.mean(0), pixels), np.tile(damping.max(0), pixels)


class CentredScreen(Normalised):
    """Centres each pixel of a screen of bytes, and scales them all by a fixed factor."""

    limit = np.inf

    def __init__(self, leaf: Leaf, factor: float) -> None:
        super().__init__(leaf, follows_steadiness=False)
        self.factor = factor
        self.scale = self.scale.new_full((), factor)

    def forward(self, x: Tensor) -> Tensor:
        dtype = hardware.autocast_dtype(x.device.type)
        return x.to(dtype).sub_(self.mean.to(dtype)).mul_(self.factor)

    def _follow(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        self._centre(self.moments.mean, np.zeros(0))


def peak_of(leaf: Leaf) -> float:
    """Returns the largest size that the bounds allow, or 1 if they stand for none."""
    peak = max(abs(float(np.min(leaf.low))), abs(float(np.max(leaf.high))))
    return peak if 0 < peak < HUGE else 1.0


def image_axes(leaf: Leaf) -> Axes | None:
    """Returns the order of the leaf's axes if its shape could be an image's."""
    shape = leaf.shape
    if leaf.sizes or leaf.is_padded:
        return None
    if len(shape) == 2 and min(shape) >= (16 if leaf.dtype == np.uint8 else SCREEN_SIDE):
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
