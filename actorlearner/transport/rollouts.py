"""A rollout as a message, and the checks that one must pass on its way back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from actorlearner import frames
from actorlearner.rollout import POLICY, Rollout
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.observations import MASK, Leaf
from actorlearner.transport.wire import BadMessage

MAX_INFO_KEYS = 4096


@dataclass(frozen=True)
class Layout:
    """What the rollouts of one run look like."""

    length: int
    width: int
    leaves: Sequence[Leaf]  # the mask's too
    actions: Actions
    state_size: int

    @property
    def nbytes(self) -> int:
        """Of a rollout without final observations."""
        row = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in self.leaves)
        row += 11 + sum(size * dtype.itemsize for size, dtype in self.actions.layout().values())
        return self.width * ((self.length + 1) * row + 4 * self.state_size)


def to_message(rollout: Rollout, layout: Layout, frames_once: bool = False) -> dict[str, Any]:
    obs = dict(rollout.obs)
    for leaf in layout.leaves:
        if frames_once and leaf.frames > 1:
            planes = frames.planes(obs[leaf.key], leaf.frames, 2)
            moved = frames.continues(planes)
            obs[leaf.key] = {"moved": moved, "frames": planes[frames.number(moved, leaf.frames)[0]]}
    return {**vars(rollout), "obs": obs, "slots": None}


def from_message(message: Any, layout: Layout, actor_id: int) -> Rollout:
    try:
        rollout = Rollout(**{**message, "slots": actor_id * layout.width + np.arange(layout.width)})
        for leaf in layout.leaves:
            if isinstance(rollout.obs[leaf.key], dict):
                rollout.obs[leaf.key] = _restacked(rollout.obs[leaf.key], leaf, layout)
        _check_arrays(rollout, layout)
        _check_values(rollout, layout)
        _check_notes(rollout, layout)
    except BadMessage:
        raise
    except (TypeError, KeyError, AttributeError, IndexError, ValueError) as error:
        raise BadMessage(f"is not a rollout: {error!r:.200}") from None
    return rollout


def _restacked(packed: Mapping[str, np.ndarray], leaf: Leaf, layout: Layout) -> np.ndarray:
    _expect("the frame numbers", packed["moved"], (layout.length + 1, layout.width), bool)
    _require(not packed["moved"][0].any(), "starts with a frame stack that it does not hold")
    new, numbers = frames.number(packed["moved"], leaf.frames)
    _expect("the frames", packed["frames"], (new.sum(), np.prod(leaf.shape) // leaf.frames), leaf.dtype)
    return frames.restack(packed["frames"], numbers, leaf.shape)


def _check_arrays(rollout: Rollout, layout: Layout) -> None:
    length, width, finals = layout.length, layout.width, len(rollout.final_index)
    for name in ("log_prob", "reward", "terminated", "truncated", "valid"):
        _expect(name, getattr(rollout, name), (length, width), np.float32 if name in ("log_prob", "reward") else bool)
    _expect("state", rollout.state, (width, layout.state_size), np.float32)
    _expect("final_state", rollout.final_state, (finals, layout.state_size), np.float32)
    _expect("final_index", rollout.final_index, (finals, 2), np.int64)
    for leaf in layout.leaves:
        _expect(leaf.key, rollout.obs[leaf.key], (length + 1, width, *leaf.shape), leaf.dtype)
        _expect(f"final {leaf.key}", rollout.final_obs[leaf.key], (finals, *leaf.shape), leaf.dtype)
    parts = layout.actions.layout()
    for name, (size, dtype) in parts.items():
        _expect(f"{name} actions", rollout.actions[name], (length, width, size), dtype)
    known = len(rollout.obs) == len(rollout.final_obs) == len(layout.leaves) and len(rollout.actions) == len(parts)
    _require(known and type(rollout.extras) is dict and not rollout.extras, "has arrays that this run does not use")


def _check_values(rollout: Rollout, layout: Layout) -> None:
    cut = np.argwhere(rollout.truncated & ~rollout.terminated)
    index = rollout.final_index
    _require(np.array_equal(index[np.lexsort(index.T[::-1])], cut), "lacks a final observation, or has one too many")
    for leaf in layout.leaves:
        if leaf.sizes:
            outside = leaf.outside(rollout.obs[leaf.key]).any() or leaf.outside(rollout.final_obs[leaf.key]).any()
            _require(not outside, f"has {leaf.name} outside its space")
    if layout.actions.sizes:
        chosen = rollout.actions["discrete"]
        _require(chosen.min() >= 0 and (chosen < layout.actions.sizes).all(), "has an action outside the space")
        if MASK in rollout.obs:
            logits = chosen + [choice.start for choice in layout.actions.choices]
            _require(np.take_along_axis(rollout.obs[MASK][:-1], logits, 2).all(), "has an action that its mask forbids")


def _check_notes(rollout: Rollout, layout: Layout) -> None:
    episodes, seconds = rollout.episodes, (rollout.env_seconds, rollout.inference_seconds)
    _require(type(rollout.version) is int and str(rollout.policy) == POLICY, "names no policy of this run")
    _require(all(type(each) is float and 0 <= each < 1e9 for each in seconds), "has times that are no times")
    _require(
        type(rollout.faults) is list and all(type(fault) is str for fault in rollout.faults),
        "has faults that are no text",
    )
    _require(type(episodes) is dict and len(episodes) <= MAX_INFO_KEYS, "has too many info keys")
    if episodes:
        count = len(episodes["return"])
        _require(
            count <= layout.length * layout.width and {"step", "slot", "length"} <= episodes.keys(),
            "has stray episodes",
        )
        for key, values in episodes.items():
            named = key in ("step", "slot", "return", "length") or key.startswith("info/")
            _require(
                named and values.shape == (count,) and values.dtype.kind in "if", "has episodes of the wrong shape"
            )


def _expect(name: str, array: Any, shape: tuple[Any, ...], dtype: Any) -> None:
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise BadMessage(f"has {name} as {found}, not {np.dtype(dtype)} {tuple(map(int, shape))}")
    if array.dtype.kind == "f" and array.size and not np.isfinite(array).all():
        raise BadMessage(f"has a NaN or an infinity in {name}")


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise BadMessage(problem)
