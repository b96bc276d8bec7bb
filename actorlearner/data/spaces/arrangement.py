"""Arranges raw observations as a policy's front end takes them. It needs no torch, so any actor can do it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# An infinite reading becomes this where no normaliser would clip it.
FAR = 1000.0


@dataclass(frozen=True)
class Arrangement:
    """Puts the channels of images last, and replaces infinite readings."""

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
