"""Stores frame stacks without their repeated frames, for the wire and for replay.

A stack is [..., H, W, frames * C], oldest frame first. Repeats are found by comparing, so that any rule for
padding an episode's start is kept exactly.
"""

import numpy as np


def planes(stacks: np.ndarray, frames: int, lead: int) -> np.ndarray:
    """Rearranges [*lead axes, H, W, frames * C] as [*lead axes, frames, H * W * C]."""
    split = stacks.reshape(*stacks.shape[:-1], frames, stacks.shape[-1] // frames)
    size = int(np.prod(stacks.shape[lead:])) // frames
    return np.ascontiguousarray(np.moveaxis(split, -2, lead)).reshape(*stacks.shape[:lead], frames, size)


def continues(planar: np.ndarray) -> np.ndarray:
    """Returns [T, B]: whether each stack of `planar` [T, B, frames, size] is the one before, moved on by a frame."""
    moved = np.zeros(planar.shape[:2], bool)
    moved[1:] = (planar[1:, :, :-1] == planar[:-1, :, 1:]).all(axis=(2, 3))
    return moved


def number(
    moved: np.ndarray, frames: int, first: np.ndarray | None = None, start: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the distinct frames from `start`, in order of time.

    `moved` is [T, B]. Where moved[0] is set, that stack is a known one, whose numbers are in `first` [B, frames].
    Returns which frames are new and the number of each, both [T, B, frames].
    """
    new = np.repeat(~moved[..., None], frames, axis=-1)
    new[1:, :, -1] = True
    numbers = start - 1 + new.cumsum().reshape(new.shape)
    if first is not None:
        numbers[0, moved[0]] = first[moved[0]]
    for t in range(1, len(moved)):
        numbers[t, moved[t], :-1] = numbers[t - 1, moved[t], 1:]
    return new, numbers


def restack(pool: np.ndarray, numbers: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Builds stacks of `shape` from the frames `pool[numbers]`, where `numbers` is [..., frames]."""
    frames = numbers.shape[-1]
    lead = numbers.shape[:-1]
    single = (*lead, *shape[:-1], shape[-1] // frames)
    return np.stack([pool[numbers[..., i]].reshape(single) for i in range(frames)], axis=-2).reshape(*lead, *shape)
