"""Turns a rollout into a message, checks one that arrives, and stacks those that have passed into a batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.data import frames
from actorlearner.data.rollout import AXES, Axes, Rollout, Rollouts, RolloutSpec, join_notes
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.transport import records
from actorlearner.transport.messages import PackedRollout
from actorlearner.transport.wire import BadMessage

_MESSAGE_FIELDS = len(PackedRollout.__annotations__)
_MASKS = f"obs/{MASK}"
_ACTIONS = "actions/discrete"


def pack(rollouts: Rollouts, specs: Mapping[str, RolloutSpec], frames_once: bool = False) -> list[PackedRollout]:
    return [to_message(rollouts[name], spec, frames_once) for name, spec in specs.items()]


def to_message(rollout: Rollout, spec: RolloutSpec, frames_once: bool = False) -> PackedRollout:
    layout = records.layout_of(spec)
    arrays: dict[str, np.ndarray] = {}
    for field, axes in AXES.items():
        value = getattr(rollout, field)
        if field != "slots" and (axes is not Axes.FINAL or len(rollout.final_index)):
            arrays |= {f"{field}/{key}": each for key, each in value.items()} if type(value) is dict else {field: value}
    description, record = layout.pack(arrays)
    loose: dict[str, object] = {name: array for name, array in arrays.items() if name not in layout.places}
    for leaf in spec.leaves:
        if frames_once and leaf.frames > 1:
            planes = frames.planes(rollout.obs[leaf.key], leaf.frames, 2)
            moved = frames.continues(planes)
            loose[f"obs/{leaf.key}"] = {"moved": moved, "frames": planes[frames.number(moved, leaf.frames)[0]]}
    columns, episodes = records.pack_episodes(rollout.episodes)
    return {
        "description": description,
        "record": record,
        "loose": loose,
        "columns": columns,
        "episodes": episodes,
        "version": rollout.version,
        "policy": rollout.policy,
        "env_seconds": rollout.env_seconds,
        "inference_seconds": rollout.inference_seconds,
        "faults": rollout.faults,
        "results": rollout.results,
    }


class CheckedRollout:
    """Holds a rollout as it came, until it is stacked. Making one raises BadMessage if the learner could not use it."""

    def __init__(self, message: Any, spec: RolloutSpec, actor_id: int) -> None:
        self.spec = spec
        self.layout = records.layout_of(spec)
        self.first_slot = actor_id * spec.width
        try:
            self.record: bytes = message["record"]
            self.loose: dict[str, np.ndarray] = message["loose"]
            self.columns: bytes = message["columns"]
            self.episodes: bytes = message["episodes"]
            self.version: int = message["version"]
            self.policy: str = message["policy"]
            self.env_seconds: float = message["env_seconds"]
            self.inference_seconds: float = message["inference_seconds"]
            self.faults: list[str] = message["faults"]
            self.results = message["results"]
            require(len(message) == _MESSAGE_FIELDS and type(self.loose) is dict, "has fields that no rollout has")
            self.layout.check(message["description"], self.record)
            if self.loose or self.layout.loose:
                self._check_loose()
            if not self.layout.is_surely_finite(self.record):
                for name in self.layout.places:
                    self._check_floats(name)
            self._check_values()
            self._check_notes()
        except BadMessage:
            raise
        except (TypeError, KeyError, AttributeError, IndexError, ValueError) as error:
            raise BadMessage(f"is not a rollout: {error!r:.200}") from None
        self.steps = self._count("valid")

    def array(self, name: str) -> np.ndarray:
        place = self.layout.places.get(name)
        return np.ndarray(place.shape, place.dtype, self.record, place.offset) if place else self.loose[name]

    def _count(self, name: str) -> int:
        count = self.layout.count(self.record, name)
        return int(np.count_nonzero(self.loose[name])) if count is None else count

    def _check_loose(self) -> None:
        for leaf in self.spec.leaves:
            if leaf.frames > 1 and isinstance(packed := self.loose[f"obs/{leaf.key}"], dict):
                self.loose = self.loose | {f"obs/{leaf.key}": _restacked(packed, leaf, self.spec)}
        expected = self.layout.loose
        if finals := len(self.loose.get("final_index", ())):
            expected = expected | {name: (each, (finals, *each.shape)) for name, each in self.layout.finals.items()}
        for name, (each, shape) in expected.items():
            expect_array(name, self.loose[name], shape, each.dtype)
            self._check_floats(name)
        require(len(self.loose) == len(expected), "has arrays that this run does not use")

    def _check_floats(self, name: str) -> None:
        array = self.array(name)
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            leaf = next((leaf for leaf in self.spec.leaves if name in _names_of(leaf)), None)
            require(leaf and not leaf.faulty(array).any(), f"has a NaN or an infinity in {name}")

    def _check_values(self) -> None:
        spec = self.spec
        index = self.loose["final_index"].tolist() if "final_index" in self.loose else []
        if index or self._count("truncated"):
            cut = np.flatnonzero(self.array("truncated") > self.array("terminated")).tolist()
            matches = sorted(index) == [list(divmod(place, spec.width)) for place in cut]
            require(matches, "lacks a final observation, or has one too many")
        for leaf in spec.leaves:
            if leaf.sizes:
                for name in _names_of(leaf)[: 1 + bool(index)]:
                    require(not leaf.outside(self.array(name)).any(), f"has {leaf.name} outside its space")
        sizes = spec.actions.sizes
        if sizes and not self.layout.is_surely_below(self.record, _ACTIONS, min(sizes)):
            beyond = self.array(_ACTIONS).view(np.uint64) >= sizes  # a negative number becomes a huge one
            require(not beyond.any(), "has an action outside the space")
        if sizes and (_MASKS in self.layout.places or _MASKS in self.loose):
            logits = self.array(_ACTIONS) + [choice.start for choice in spec.actions.choices]
            require(np.take_along_axis(self.array(_MASKS)[:-1], logits, 2).all(), "has an action that its mask forbids")

    def _check_notes(self) -> None:
        require(type(self.version) is int and type(self.policy) is str, "names no version of a policy")
        for seconds in (self.env_seconds, self.inference_seconds):
            require(type(seconds) is float and 0 <= seconds < 1e9, "has times that are no times")
        if type(self.faults) is not list or self.faults:
            require(type(self.faults) is list and set(map(type, self.faults)) == {str}, "has faults that are no text")
        require(type(self.results) is list, "has stray results")
        for result in self.results:
            require(tuple(map(type, result)) == (str, int, bool) and abs(result[1]) < 2, "has stray results")
        require(type(self.columns) is bytes and type(self.episodes) is bytes, "has stray episodes")
        if self.columns or self.episodes:
            count, rest = divmod(len(self.episodes), records.row_dtype(self.columns).itemsize)
            require(count <= self.spec.length * self.spec.width and not rest, "has stray episodes")


Delivery = list[CheckedRollout]  # one for each policy, all of one version


def check(messages: object, specs: Mapping[str, RolloutSpec], actor_id: int) -> Delivery:
    """Takes what `pack` has made, and raises BadMessage for anything that the learner could not use."""
    if type(messages) is not list or len(messages) != len(specs):
        raise BadMessage("does not hold a rollout for each policy")
    found: Delivery = []
    for name, spec in specs.items():
        found.append(rollout := CheckedRollout(messages[len(found)], spec, actor_id))
        require(rollout.policy == name, "names no policy of this run")
        require(rollout.version == found[0].version, "holds rollouts of different versions")
    return found


def batch_of(deliveries: Sequence[Delivery]) -> Rollouts:
    return Rollouts({parts[0].policy: _stack(parts) for parts in zip(*deliveries, strict=True)})


def unpack(messages: object, specs: Mapping[str, RolloutSpec], actor_id: int) -> Rollouts:
    """Undoes `pack`, with every check."""
    return batch_of([check(messages, specs, actor_id)])


def from_message(message: object, spec: RolloutSpec, actor_id: int) -> Rollout:
    """Undoes `to_message`, with every check."""
    return _stack([CheckedRollout(message, spec, actor_id)])


def _stack(parts: Sequence[CheckedRollout]) -> Rollout:
    """Puts rollouts side by side, as `data.rollout.stack` does with whole ones."""
    spec = parts[0].spec
    layout = parts[0].layout
    arrays = layout.stack([part.record for part in parts])
    for name, (each, _) in layout.loose.items():
        loose = [part.loose[name] for part in parts]
        arrays[name] = np.concatenate(loose, each.axes.column_axis) if len(parts) > 1 else loose[0]
    finals = {place: part.loose for place, part in enumerate(parts) if "final_index" in part.loose}
    for name, each in layout.finals.items():
        found = [loose[name] for loose in finals.values()]
        arrays[name] = np.concatenate(found) if found else np.empty((0, *each.shape), each.dtype)
    if finals:
        places = np.repeat(list(finals), [len(loose["final_index"]) for loose in finals.values()])
        arrays["final_index"][:, 1] += spec.width * places
    arrays["slots"] = np.add.outer([part.first_slot for part in parts], np.arange(spec.width)).ravel()
    episodes = records.stack_episodes([(part.columns, part.episodes, part.first_slot) for part in parts])
    return Rollout(**spec.fields_of(arrays), episodes=episodes, **join_notes(parts))


def _names_of(leaf: Leaf) -> tuple[str, str]:
    return f"obs/{leaf.key}", f"final_obs/{leaf.key}"


def _restacked(packed: Mapping[str, np.ndarray], leaf: Leaf, spec: RolloutSpec) -> np.ndarray:
    expect_array("the frame numbers", packed["moved"], (spec.length + 1, spec.width), bool)
    require(not packed["moved"][0].any(), "starts with a frame stack that it does not hold")
    new, numbers = frames.number(packed["moved"], leaf.frames)
    expect_array("the frames", packed["frames"], (new.sum(), math.prod(leaf.shape) // leaf.frames), leaf.dtype)
    return frames.restack(packed["frames"], numbers, leaf.shape)


def expect_array(name: str, array: object, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    if not isinstance(array, np.ndarray) or array.shape != shape or array.dtype != dtype:
        found = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
        raise BadMessage(f"has {name} as {found}, not {np.dtype(dtype)} {tuple(map(int, shape))}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise BadMessage(problem)
