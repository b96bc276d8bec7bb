"""Turns the arrays of any library into NumPy's."""

from typing import Any

import numpy as np


def as_array(value: Any) -> np.ndarray:
    """Returns a NumPy array of numbers, lists, tensors on any device, or objects with the array or DLPack protocol."""
    if hasattr(value, "detach"):  # a torch tensor, which NumPy refuses if it has a gradient or is in bfloat16
        value = value.detach().cpu()
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # it is on a device, or is a list of such things
        return np.array([as_array(each) for each in value]) if isinstance(value, list | tuple) else _from_dlpack(value)
    if array.dtype.kind not in "OV":
        return array
    if array.dtype.name == "bfloat16":  # JAX's
        return array.astype(np.float32)
    if isinstance(value, list | tuple):
        return np.array([as_array(each) for each in value])
    return _from_dlpack(value) if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray) else array


def _from_dlpack(value: Any) -> np.ndarray:
    on_cpu = value.__dlpack_device__()[0] == 1
    return np.from_dlpack(value) if on_cpu else np.from_dlpack(value, device="cpu")
