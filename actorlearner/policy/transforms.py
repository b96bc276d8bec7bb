"""Transforms batches of observations. Images are [N, H, W, C]."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actorlearner.config import imports
from actorlearner.errors import UsageError

_FORMS = {"grey": "grey", "gray": "gray", "resize": "resize=HxW", "crop": "crop=TOP,LEFT,H,W", "stack": "stack=N"}


@dataclass(frozen=True)
class Stack:
    """Joins the last few observations along the last axis, oldest first. An episode's first one fills the stack."""

    frames: int

    def push(self, new: Tensor, history: Tensor, first: Tensor | None) -> Tensor:
        """Returns the next stack, in the dtype of the last one."""
        new = new.to(history.dtype)
        stack = torch.cat([history[..., new.shape[-1] :], new], -1)
        if first is None:
            return stack
        if not first.is_cpu or torch.compiler.is_exporting():  # a device would be waited for, and a graph cannot ask
            return torch.where(first.view(-1, *[1] * (new.ndim - 1)), torch.cat([new] * self.frames, -1), stack)
        if first.any():
            stack[first] = torch.cat([new[first]] * self.frames, -1)
        return stack


def parse(reference: object) -> Callable[[Tensor], Tensor] | Stack:
    name, _, text = reference.lower().partition("=") if isinstance(reference, str) else ("", "", "")
    if name not in _FORMS:
        if imports.is_plain_name(reference):
            raise UsageError(f"unknown transform {reference!r}. Use {', '.join(_FORMS.values())} or an import path.")
        found = imports.load(reference, "transforms")
        if not callable(found := found() if isinstance(found, type) else found):
            raise UsageError(f"the transform {imports.name_of(reference)} must be a function from tensor to tensor.")
        return found
    numbers = [int(part) if part.strip().isdecimal() else -1 for part in re.split("[x,]", text) if text]
    match name, numbers:
        case ("grey" | "gray", []):
            return grey
        case ("resize", [_] | [_, _]) if min(numbers) > 0:
            return partial(resize, size=(numbers[0], numbers[-1]))
        case ("crop", [top, left, height, width]) if min(top, left, height - 1, width - 1) >= 0:
            return partial(crop, top=top, left=left, height=height, width=width)
        case ("stack", [frames]) if frames > 0:
            return Stack(frames)
    raise UsageError(f"cannot read the transform {reference!r}. Write {_FORMS[name]}.")


def is_built_in(step: object) -> bool:
    return getattr(step, "func", step) in (grey, resize, crop)


def grey(images: Tensor) -> Tensor:
    if images.ndim == 4 and images.shape[-1] == 1:
        return images
    if images.ndim != 4 or images.shape[-1] != 3:
        raise UsageError(f"the transform grey needs RGB images, not shape {tuple(images.shape[1:])}.")
    luma = images.float() @ torch.tensor([[0.299], [0.587], [0.114]], device=images.device)
    # Bytes give whole thousandths. Left alone, an exact half would round up on one machine and down on another.
    return _like(luma.add_(0.0005) if images.dtype == torch.uint8 else luma, images)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.ndim != 4:
        raise UsageError(f"the transform resize needs images, not shape {tuple(images.shape[1:])}.")
    planes = images.permute(0, 3, 1, 2)
    if torch.compiler.is_exporting():
        return _resized_by_products(planes, size).permute(0, 2, 3, 1)
    if not (images.dtype == torch.uint8 and images.is_cpu):
        planes = planes.float()
    return _like(functional.interpolate(planes, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1), images)


def _resized_by_products(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """Resizes by two matrix products, because ONNX's Resize gives other pixels. Bytes follow torch's fixed point."""
    in_bytes = planes.dtype == torch.uint8
    x = planes.double() if in_bytes else planes.float()
    for after in reversed(size):
        scale = x.shape[-1] / after
        distances = np.arange(0.5, x.shape[-1])[:, None] - np.arange(0.5, after) * scale
        weights = np.maximum(1 - np.abs(distances) / max(scale, 1), 0)
        weights /= weights.sum(0)
        if in_bytes:
            unit = 2 ** next((bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15), 22)
            weights = np.floor(weights * unit + 0.5) / unit
        x = (x @ torch.tensor(weights, dtype=x.dtype)).mT
        x = (x + 0.5).floor().clamp(max=255) if in_bytes else x
    return x.to(torch.uint8) if in_bytes else x


def crop(images: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    if images.ndim != 4 or top + height > images.shape[1] or left + width > images.shape[2]:
        raise UsageError(f"crop={top},{left},{height},{width} does not fit in shape {tuple(images.shape[1:])}.")
    return images[:, top : top + height, left : left + width]


def _like(result: Tensor, original: Tensor) -> Tensor:
    """Keeps bytes as bytes, so that rollouts stay small."""
    return result.round().to(torch.uint8) if original.dtype == torch.uint8 and result.is_floating_point() else result
