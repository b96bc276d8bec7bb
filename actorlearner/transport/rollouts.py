"""Turns a rollout into a message, and checks one on its way back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.data import frames
from actorlearner.data.rollout import AXES, Rollout, Rollouts, RolloutSpec
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.transport.wire import BadMessage

MAX_INFO_KEYS = 4096


def pack(rollouts: Rollouts, specs: Mapping[str, RolloutSpec], frames_once: bool = False) -> list[dict[str, object]]:
    return [to_message(rollouts[name], spec, frames_once) for name, spec in specs.items()]


def unpack(messages: object, specs: Mapping[str, RolloutSpec], actor_id: int) -> Rollouts:
    """Undoes `pack`, and raises BadMessage for anything that the learner could not use."""
    if type(messages) is not list or len(messages) != len(specs):
        raise BadMessage("does not hold a rollout for each policy")
    found = [from_message(message, spec, actor_id) for message, spec in zip(messages, specs.values(), strict=True)]
    require([each.policy for each in found] == list(specs), "names no policy of this run")
    require(len({each.version for each in found}) == 1, "holds rollouts of different versions")
    return Rollouts(zip(specs, found, strict=True))


def to_message(rollout: Rollout, spec: RolloutSpec, frames_once: bool = False) -> dict[str, object]:
    obs = dict(rollout.obs)
    for leaf in spec.leaves:
        if frames_once and leaf.frames > 1:
            planes = frames.planes(obs[leaf.key], leaf.frames, 2)
            moved = frames.continues(planes)
            obs[leaf.key] = {"moved": moved, "frames": planes[frames.number(moved, leaf.frames)[0]]}
    return {**vars(rollout), "obs": obs, "slots": None, "mean_version": None}


def from_message(message: Mapping[str, Any], spec: RolloutSpec, actor_id: int) -> Rollout:
    try:
        slots = actor_id * spec.width + np.arange(spec.width)
        rollout = Rollout(**{**message, "slots": slots})
        for leaf in spec.leaves:
            if leaf.frames > 1 and isinstance(rollout.obs[leaf.key], dict):
                rollout.obs[leaf.key] = _restacked(rollout.obs[leaf.key], leaf, spec)
        _check_arrays(rollout, spec)
        _check_values(rollout, spec)
        _check_notes(rollout, spec)
        if rollout.episodes:
            rollout.episodes = rollout.episodes | {"slot": rollout.episodes["slot"] + actor_id * spec.width}
    except BadMessage:
        raise
    except (TypeError, KeyError, AttributeError, IndexError, ValueError) as error:
        raise BadMessage(f"is not a rollout: {error!r:.200}") from None
    return rollout


def _restacked(packed: Mapping[str, np.ndarray], leaf: Leaf, spec: RolloutSpec) -> np.ndarray:
    expect_array("the frame numbers", packed["moved"], (spec.length + 1, spec.width), bool)
    require(not packed["moved"][0].any(), "starts with a frame stack that it does not hold")
    new, numbers = frames.number(packed["moved"], leaf.frames)
    expect_array("the frames", packed["frames"], (new.sum(), math.prod(leaf.shape) // leaf.frames), leaf.dtype)
    return frames.restack(packed["frames"], numbers, leaf.shape)


def _check_arrays(rollout: Rollout, spec: RolloutSpec) -> None:
    for each, shape in spec.shapes(len(rollout.final_index)):
        expect_array(each.name, array := each.of(rollout), shape, each.dtype)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            leaf = next(
                (leaf for leaf in spec.leaves if each.field in ("obs", "final_obs") and leaf.key == each.key), None
            )
            require(leaf and not leaf.faulty(array).any(), f"has a NaN or an infinity in {each.name}")
    values = [getattr(rollout, name) for name in AXES]
    count = sum(len(value) if type(value) is dict else 1 for value in values)
    require(count == len(spec.arrays), "has arrays that this run does not use")


def _check_values(rollout: Rollout, spec: RolloutSpec) -> None:
    cut = np.argwhere(rollout.truncated & ~rollout.terminated)
    index = rollout.final_index
    require(np.array_equal(index[np.lexsort(index.T[::-1])], cut), "lacks a final observation, or has one too many")
    for leaf in spec.leaves:
        if leaf.sizes:
            outside = leaf.outside(rollout.obs[leaf.key]).any() or leaf.outside(rollout.final_obs[leaf.key]).any()
            require(not outside, f"has {leaf.name} outside its space")
    if spec.actions.sizes:
        chosen = rollout.actions["discrete"]
        require(chosen.min() >= 0 and (chosen < spec.actions.sizes).all(), "has an action outside the space")
        if MASK in rollout.obs:
            logits = chosen + [choice.start for choice in spec.actions.choices]
            require(np.take_along_axis(rollout.obs[MASK][:-1], logits, 2).all(), "has an action that its mask forbids")


def _check_notes(rollout: Rollout, spec: RolloutSpec) -> None:
    episodes = rollout.episodes
    seconds = (rollout.env_seconds, rollout.inference_seconds)
    require(type(rollout.version) is int and type(rollout.policy) is str, "names no version of a policy")
    require(rollout.mean_version is None, "is a batch, not a rollout")
    require(all(type(each) is float and 0 <= each < 1e9 for each in seconds), "has times that are no times")
    require(
        type(rollout.faults) is list and all(type(fault) is str for fault in rollout.faults),
        "has faults that are no text",
    )
    kinds = {tuple(map(type, result)) for result in rollout.results}
    require(
        type(rollout.results) is list
        and kinds <= {(str, int, bool)}
        and all(abs(each[1]) < 2 for each in rollout.results),
        "has stray results",
    )
    require(type(episodes) is dict and len(episodes) <= MAX_INFO_KEYS, "has too many info keys")
    if episodes:
        count = len(episodes["return"])
        require(
            count <= spec.length * spec.width and {"step", "slot", "length"} <= episodes.keys(),
            "has stray episodes",
        )
        for key, values in episodes.items():
            named = key in ("step", "slot", "return", "length", "team_return") or key.startswith("info/")
            require(named and values.shape == (count,) and values.dtype.kind in "if", "has episodes of the wrong shape")


def expect_array(name: str, array: object, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise BadMessage(f"has {name} as {found}, not {np.dtype(dtype)} {tuple(map(int, shape))}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BadMessage(problem)
