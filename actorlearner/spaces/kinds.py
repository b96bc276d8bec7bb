"""Decides which leaves of an observation are images, by their dtype, bounds and shape together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from actorlearner.errors import UsageError, suggestion
from actorlearner.spaces.description import HUGE
from actorlearner.spaces.observations import SCREEN_SIDE, Leaf, SequenceLeaf

KINDS = ("image", "table", "raw")


def understand(leaves: Sequence[Leaf], frames: int, rules: int, kinds: Mapping[str, Any]) -> list[Leaf]:
    """Returns the leaves with their kinds decided. `kinds` holds the user's choices by key."""
    keys = [leaf.key for leaf in leaves]
    for key, kind in kinds.items():
        if key not in keys:
            hint = suggestion(key, keys)
            raise UsageError(f"--observation-kinds names {key!r}, but the observation has {', '.join(keys)}.{hint}")
        if kind not in KINDS:
            raise UsageError(f"--observation-kinds takes {', '.join(KINDS)} for a key, not {kind!r}.")
    return [_understood(replace(leaf, rules=rules), frames, kinds.get(leaf.key)) for leaf in leaves]


def _understood(leaf: Leaf, frames: int, kind: str | None) -> Leaf:
    axes = image_axes(leaf)
    if isinstance(leaf, SequenceLeaf) and kind in ("image", "table"):
        raise UsageError(
            f"{leaf.name} is a Sequence, and cannot be taken for {'an' if kind == 'image' else 'a'} {kind}."
        )
    if kind == "image":
        if not (axes := axes or {2: "HW", 3: "HWC", 4: "SHWC"}.get(len(leaf.shape))):
            raise UsageError(f"{leaf.name} has shape {leaf.shape}, and an image has two to four axes.")
    elif kind == "table" or (axes and leaf.rules > 1 and not _holds_pixels(leaf, axes)):
        axes = None
    leaf = replace(leaf, axes=axes, frames=frames if axes else 1, raw=kind == "raw")
    return replace(leaf, sizes=(), starts=()) if kind else leaf


def image_axes(leaf: Leaf) -> Any:
    """Returns the order of the leaf's axes if its shape could be an image's, or else None."""
    shape = leaf.shape
    if leaf.sizes or isinstance(leaf, SequenceLeaf):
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


def _holds_pixels(leaf: Leaf, axes: str) -> bool:
    """Returns whether an array that has an image's shape is one. In doubt it is not, since a table always learns."""
    if leaf.dtype in (bool, np.uint8):
        return True
    size = dict(zip(axes, leaf.shape, strict=True))
    side = min(size["H"], size["W"])
    span = float(leaf.high) - float(leaf.low) if np.ndim(leaf.low) == np.ndim(leaf.high) == 0 else np.inf
    if side < SCREEN_SIDE:  # a board
        return span <= 255 and (leaf.dtype.kind != "f" or side >= 8)
    # A depth camera, or a wrapper that normalises, declares no bounds.
    camera = size["H"] == size["W"] or (side >= 64 and size.get("C") in (1, 3, 4))
    return span < HUGE or camera
