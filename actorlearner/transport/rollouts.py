"""Turns a rollout into a message, and checks one on its way back."""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.data import frames
from actorlearner.data.rollout import AXES, Rollout, Rollouts, RolloutSpec
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.transport.wire import BadMessage

MAX_INFO_KEYS = 4096
_NEEDED_COLUMNS = {"step", "slot", "return", "length"}  # of a table of episodes
_NAMED_COLUMNS = {*_NEEDED_COLUMNS, "team_return"}
_FIELDS = list(Rollout.__dataclass_fields__)
_all_fields = itemgetter(*_FIELDS)
_array_fields = itemgetter(*AXES)


def pack(rollouts: Rollouts, specs: Mapping[str, RolloutSpec], frames_once: bool = False) -> list[dict[str, object]]:
    return [to_message(rollouts[name], spec, frames_once) for name, spec in specs.items()]


def unpack(messages: object, specs: Mapping[str, RolloutSpec], actor_id: int) -> Rollouts:
    """Undoes `pack`, and raises BadMessage for anything that the learner could not use."""
    if type(messages) is not list or len(messages) != len(specs):
        raise BadMessage("does not hold a rollout for each policy")
    found = Rollouts()
    for message, (name, spec) in zip(messages, specs.items(), strict=True):
        rollout = from_message(message, spec, actor_id)
        require(rollout.policy == name, "names no policy of this run")
        require(not found or rollout.version == found.version, "holds rollouts of different versions")
        found[name] = rollout
    return found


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
        first_slot = actor_id * spec.width
        rollout = Rollout(*_all_fields(message))  # keywords that were decoded are slow to match
        require(len(message) == len(_FIELDS), "has fields that no rollout has")
        rollout.slots = np.arange(first_slot, first_slot + spec.width)
        for leaf in spec.leaves:
            if leaf.frames > 1 and isinstance(rollout.obs[leaf.key], dict):
                rollout.obs[leaf.key] = _restacked(rollout.obs[leaf.key], leaf, spec)
        _check_arrays(rollout, spec)
        _check_values(rollout, spec)
        _check_notes(rollout, spec)
        if rollout.episodes:
            rollout.episodes = rollout.episodes | {"slot": rollout.episodes["slot"] + first_slot}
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
    """Checks shapes, dtypes and floats. It runs for every array of every rollout, so it makes few calls."""
    fields = vars(rollout)
    for each, shape in spec.shapes(len(rollout.final_index)):
        array = fields[each.field] if each.key is None else fields[each.field][each.key]
        dtype = each.dtype
        if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
            expect_array(each.name, array, shape, dtype)
        if dtype.kind == "f" and array.size and np.count_nonzero(np.isfinite(array)) < array.size:
            leaf = next(
                (leaf for leaf in spec.leaves if each.field in ("obs", "final_obs") and leaf.key == each.key), None
            )
            require(leaf and not leaf.faulty(array).any(), f"has a NaN or an infinity in {each.name}")
    count = sum([len(value) if type(value) is dict else 1 for value in _array_fields(fields)])
    require(count == len(spec.arrays), "has arrays that this run does not use")


def _check_values(rollout: Rollout, spec: RolloutSpec) -> None:
    index = rollout.final_index
    if len(index) or np.count_nonzero(rollout.truncated):
        cut = np.divmod(np.flatnonzero(rollout.truncated & ~rollout.terminated), spec.width)
        in_order = index[np.lexsort(index.T[::-1])]
        require(np.array_equal(in_order.T, cut), "lacks a final observation, or has one too many")
    for leaf in spec.leaves:
        if leaf.sizes:
            outside = leaf.outside(rollout.obs[leaf.key]).any() or leaf.outside(rollout.final_obs[leaf.key]).any()
            require(not outside, f"has {leaf.name} outside its space")
    if spec.actions.sizes:
        chosen = rollout.actions["discrete"]
        beyond = chosen.view(np.uint64) >= spec.actions.sizes  # where a negative number is a huge one
        require(not np.count_nonzero(beyond), "has an action outside the space")
        if MASK in rollout.obs:
            logits = chosen + [choice.start for choice in spec.actions.choices]
            require(np.take_along_axis(rollout.obs[MASK][:-1], logits, 2).all(), "has an action that its mask forbids")


def _check_notes(rollout: Rollout, spec: RolloutSpec) -> None:
    require(type(rollout.version) is int and type(rollout.policy) is str, "names no version of a policy")
    require(rollout.mean_version is None, "is a batch, not a rollout")
    for seconds in (rollout.env_seconds, rollout.inference_seconds):
        require(type(seconds) is float and 0 <= seconds < 1e9, "has times that are no times")
    require(type(rollout.faults) is list, "has faults that are no text")
    for fault in rollout.faults:
        require(type(fault) is str, "has faults that are no text")
    require(type(rollout.results) is list, "has stray results")
    for result in rollout.results:
        require(tuple(map(type, result)) == (str, int, bool) and abs(result[1]) < 2, "has stray results")
    episodes = rollout.episodes
    require(type(episodes) is dict and len(episodes) <= MAX_INFO_KEYS, "has too many info keys")
    if episodes:
        count = len(episodes["return"])
        require(count <= spec.length * spec.width and episodes.keys() >= _NEEDED_COLUMNS, "has stray episodes")
        for key, values in episodes.items():
            named = key in _NAMED_COLUMNS or key.startswith("info/")
            require(named and values.shape == (count,) and values.dtype.kind in "if", "has episodes of the wrong shape")


def expect_array(name: str, array: object, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise BadMessage(f"has {name} as {found}, not {np.dtype(dtype)} {tuple(map(int, shape))}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BadMessage(problem)
