"""Turns what a callback logs into a number, or into a summary for TensorBoard."""

import io

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from actorlearner.data.spaces.conversion import as_array
from actorlearner.errors import UsageError


def convert(name: str, value: object) -> float | Summary:
    if isinstance(value, str):
        return summary.text(name, value)
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = Image.open(png)
    array = np.asarray(value.convert("RGBA")) if isinstance(value, Image.Image) else as_array(value)
    if array.size == 1 and array.ndim < 2 and array.dtype.kind in "biuf":
        return float(array.item())
    return summary.image(name, _pixels(name, array), dataformats="HWC")


def _pixels(name: str, array: np.ndarray) -> np.ndarray:
    """Returns an image as bytes, [H, W, C]."""
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype.kind not in "biuf" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise UsageError(
            f"run.log({name!r}) takes a number, text, a Matplotlib figure, or an image with 1, 3 or 4 channels, "
            f"not {array.dtype} values of shape {array.shape}."
        )
    scale = 1 if array.dtype.kind in "iu" else 255
    if not 0 <= array.min() <= array.max() <= 255 / scale:
        raise UsageError(
            f"run.log({name!r}): an image holds integers from 0 to 255 or floats from 0 to 1, "
            f"not {array.dtype} values from {array.min()} to {array.max()}."
        )
    return np.atleast_3d(np.round(array.astype(float) * scale).astype(np.uint8))
