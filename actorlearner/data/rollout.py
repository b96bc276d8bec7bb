"""Defines the data contract between actors and learners. A batch is a rollout with more columns.

Each array is declared once, in `Rollout`. Allocating, sending, checking, stacking and replay follow that declaration.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import Leaf

# NumPy arrays from an actor; tensors once a feed has moved them to the learner's device.
Array = Any
Item = tuple[tuple[int, ...], DTypeLike]  # the shape and dtype of one entry
POLICY = "main"
DURATION = "duration"
ASKED = "asked"


class Axes(Enum):
    """The leading axes of an array: T steps, B slots, and K steps that were truncated and not terminated."""

    STEP = "[T, B]"
    OBSERVATION = "[T + 1, B]"
    SLOT = "[B]"
    FINAL = "[K]"

    @property
    def column_axis(self) -> int:
        return int(self in (Axes.STEP, Axes.OBSERVATION))

    def sizes(self, length: int, width: int, finals: int) -> tuple[int, ...]:
        if self.column_axis:
            return length + (self is Axes.OBSERVATION), width
        return (width if self is Axes.SLOT else finals,)


def _array(axes: Axes, item: object, replayed: bool = False, **default: Any) -> Any:
    """Declares an array. `item` is the shape and dtype of one entry, or a function that finds them in a `RolloutSpec`.

    A field that is a dict of arrays has a dict of such pairs. Replay keeps observations, and the `replayed` fields.
    """
    return field(metadata={"axes": axes, "item": item, "replayed": replayed}, **default)


def _observations(spec: "RolloutSpec") -> dict[str, Item]:
    return {leaf.key: (leaf.shape, leaf.dtype) for leaf in spec.leaves}


def _actions(spec: "RolloutSpec") -> dict[str, Item]:
    return {name: ((size,), dtype) for name, (size, dtype) in spec.actions.layout().items()}


def _outcomes(spec: "RolloutSpec") -> dict[str, Item]:
    return {leaf.key: (leaf.shape, leaf.dtype) for leaf in spec.outcomes}


def _costs(spec: "RolloutSpec") -> dict[str, Item]:
    return dict.fromkeys(spec.limited, ((), np.float32))


def _timing(spec: "RolloutSpec") -> dict[str, Item]:
    return {DURATION: ((), np.float32)} if spec.is_timed else {}


def _advice(spec: "RolloutSpec") -> dict[str, Item]:
    return {**_actions(spec), ASKED: ((), bool)} if spec.is_advised else {}


def _state(spec: "RolloutSpec") -> Item:
    return (spec.state_size,), np.float32


class MatchResult(NamedTuple):
    """Says how a match against an opponent went for the learner: 1, 0 or -1. A test is not learned from."""

    opponent: str
    outcome: int
    is_test: bool


@dataclass
class Rollout:
    """Holds T steps of B slots. Step t goes from obs[t] to obs[t + 1], unless it ends an episode."""

    obs: dict[str, Array] = _array(Axes.OBSERVATION, _observations)
    actions: dict[str, Array] = _array(Axes.STEP, _actions, replayed=True)  # "discrete", "continuous" or both
    log_prob: Array = _array(Axes.STEP, ((), np.float32))  # of the behaviour policy
    reward: Array = _array(Axes.STEP, ((), np.float32), replayed=True)
    terminated: Array = _array(Axes.STEP, ((), bool))
    truncated: Array = _array(Axes.STEP, ((), bool))
    valid: Array = _array(Axes.STEP, ((), bool))  # false for an autoreset filler, or a step that held a NaN
    state: Array = _array(Axes.SLOT, _state)  # the recurrent state before step 0
    slots: Array = _array(Axes.SLOT, ((), np.int64))  # which of the learner's envs each column is
    # The number of each column's step 0. Steps of one slot followed each other if, and only if, their numbers do.
    first_step: Array = _array(Axes.SLOT, ((), np.int64))
    final_obs: dict[str, Array] = _array(Axes.FINAL, _observations)
    final_state: Array = _array(Axes.FINAL, _state)  # the recurrent state that meets the final observation
    final_index: Array = _array(Axes.FINAL, ((2,), np.int64))  # step and column
    # For hindsight replay: the goal that each step achieved, even if it ended its episode, and numbers of its info.
    outcomes: dict[str, Array] = _array(Axes.STEP, _outcomes, replayed=True, default_factory=dict)
    costs: dict[str, Array] = _array(Axes.STEP, _costs, replayed=True, default_factory=dict)  # that have a --limit
    timing: dict[str, Array] = _array(Axes.STEP, _timing, replayed=True, default_factory=dict)  # any DURATION
    # The actions that a teacher would have taken, and where it was ASKED.
    advice: dict[str, Array] = _array(Axes.STEP, _advice, default_factory=dict)
    extras: dict[str, Array] = _array(Axes.STEP, {}, default_factory=dict)  # added in the learner
    # The episodes that ended, in order: "step", "slot", "return", "length" and "info/<key>" (NaN where absent).
    episodes: dict[str, np.ndarray] = field(default_factory=dict)
    version: int = 0  # batches that the acting policy had learned from; in a batch, the oldest
    mean_version: float | None = None  # of a batch whose rollouts may differ in it
    policy: str = POLICY
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    faults: list[str] = field(default_factory=list)  # what the envs gave that had to be left out
    results: list[MatchResult] = field(default_factory=list)  # of the matches that ended
    host_resets: Array | None = None  # in a batch on a GPU: `resets`, as a tensor that is read without a wait

    @property
    def resets(self) -> Array:
        """Says for each step, [T, B], whether the recurrent state is cleared after it."""
        return self.terminated | self.truncated | ~self.valid

    @property
    def core_resets(self) -> Array:
        """Returns `resets` from where a recurrent core reads them best."""
        return self.resets if self.host_resets is None else self.host_resets

    @property
    def counted(self) -> Array:
        """Marks the steps, [T, B], that this rank learns from. Ranks that hold the same rollout each have a share."""
        return self.valid & self.extras["share"] if "share" in self.extras else self.valid

    def discounts(self, gamma: float) -> Array:
        """Returns `gamma` or, where steps take unequal time, what each step discounts by, [T, B]."""
        return discounts(gamma, self.timing.get(DURATION))

    @property
    def next_obs(self) -> dict[str, Array]:
        """Returns each step's true successor, [T, B, ...]: at a time limit, the final observation."""
        found = {}
        for key, array in self.obs.items():
            found[key] = array[1:].copy() if isinstance(array, np.ndarray) else array[1:].clone()
            found[key][tuple(self.final_index.T)] = self.final_obs[key]
        return found

    def map(self, change: Callable[[Array], Array], *only: Axes) -> "Rollout":
        """Changes every array, or `only` those with these axes."""
        names = (name for name, axes in AXES.items() if not only or axes in only)
        return replace(self, **{name: _each(change, getattr(self, name)) for name in names})

    def head(self, length: int) -> "Rollout":
        """Returns the first steps of a rollout whose later ones were never taken."""
        return self.map(lambda array: array[:length], Axes.STEP).map(lambda obs: obs[: length + 1], Axes.OBSERVATION)

    def columns(self, index: Array) -> "Rollout":
        """Returns the columns in `index`, which holds each at most once."""
        take = (lambda array: array.take(index, 1)) if isinstance(index, np.ndarray) else lambda array: array[:, index]
        part = self.map(take, Axes.STEP, Axes.OBSERVATION)
        part = replace(part.map(lambda array: array[index], Axes.SLOT), host_resets=None)
        if not len(self.final_index):  # picking among finals makes the host wait for a GPU
            return replace(part, episodes={})
        matches = self.final_index[:, 1:] == index
        part = part.map(lambda array: array[matches.any(1)], Axes.FINAL)
        part.final_index[:, 1] = (matches * 1).argmax(1)[matches.any(1)]
        return replace(part, episodes={})


AXES: dict[str, Axes] = {entry.name: entry.metadata["axes"] for entry in fields(Rollout) if entry.metadata}


class Rollouts(dict[str, Rollout]):
    """Holds a rollout for each of a run's policies, by name. They come from the same play, and have one version."""

    @property
    def version(self) -> int:
        return next(iter(self.values())).version

    @property
    def steps(self) -> int:
        return sum(int(rollout.counted.sum()) for rollout in self.values())

    @property
    def env_seconds(self) -> float:
        return sum(rollout.env_seconds for rollout in self.values())

    @property
    def inference_seconds(self) -> float:
        return sum(rollout.inference_seconds for rollout in self.values())

    @property
    def episodes(self) -> dict[str, np.ndarray]:
        """Returns all policies' episodes in one table. With several, each also has columns of its own."""
        if len(self) == 1:
            return next(iter(self.values())).episodes
        tables = {name: rollout.episodes for name, rollout in self.items() if rollout.episodes}
        return join_episodes(
            [table | {f"{key}/{name}": table[key] for key in ("return", "length")} for name, table in tables.items()]
        )

    @classmethod
    def stacked(cls, parts: Sequence["Rollouts"]) -> "Rollouts":
        return parts[0] if len(parts) == 1 else cls({name: stack([each[name] for each in parts]) for name in parts[0]})


class ArraySpec(NamedTuple):
    """Describes one array of a rollout. `key` says which it is, in a field that is a dict."""

    field: str
    key: str | None
    axes: Axes
    shape: tuple[int, ...]
    dtype: np.dtype
    replayed: bool
    name: str  # the field, and any key

    def of(self, rollout: Rollout) -> Array:
        value = getattr(rollout, self.field)
        return value if self.key is None else value[self.key]


@dataclass(frozen=True, eq=False)
class RolloutSpec:
    """Describes the rollouts of one policy."""

    length: int
    width: int
    leaves: Sequence[Leaf]  # the mask's too
    actions: Actions
    state_size: int
    outcomes: Sequence[Leaf] = ()
    limited: Sequence[str] = ()  # the keys of the costs
    is_timed: bool = False
    is_advised: bool = False

    @cached_property
    def arrays(self) -> list[ArraySpec]:
        found = []
        for entry in filter(lambda entry: entry.metadata, fields(Rollout)):
            axes, item, replayed = entry.metadata.values()
            item = item(self) if callable(item) else item
            for key, (shape, dtype) in item.items() if isinstance(item, dict) else [(None, item)]:
                name = entry.name if key is None else f"{entry.name}/{key}"
                found.append(ArraySpec(entry.name, key, axes, shape, np.dtype(dtype), replayed, name))
        return found

    def shapes(self) -> Iterator[tuple[ArraySpec, tuple[int, ...]]]:
        """Yields each array with its whole shape, in a rollout that has no final observations."""
        return ((each, each.axes.sizes(self.length, self.width, 0) + each.shape) for each in self.arrays)

    @cached_property
    def nbytes(self) -> int:
        """Returns the size of a rollout that has no final observations."""
        return sum(math.prod(shape) * each.dtype.itemsize for each, shape in self.shapes())

    def allocate(self) -> Rollout:
        """Returns a rollout of uninitialised arrays, with no final observations."""
        arrays = {each.name: np.empty(shape, each.dtype) for each, shape in self.shapes()}
        arrays["first_step"].fill(0)  # which follows nothing
        return Rollout(**self.fields_of(arrays))

    def fields_of(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Returns a rollout's fields, given its arrays by name."""
        found: dict[str, Array] = {}
        for each in self.arrays:
            if each.key is None:
                found[each.field] = arrays[each.name]
            else:
                found.setdefault(each.field, {})[each.key] = arrays[each.name]
        return found


def discounts(gamma: float, durations: Array | None) -> Array:
    """Returns gamma to the power of each duration. Its logarithm keeps the digits that float32 loses near 1."""
    if durations is None:
        return gamma
    exponents = durations * math.log(max(gamma, 1e-300))
    return np.exp(exponents) if isinstance(exponents, np.ndarray) else exponents.exp()


def stack(rollouts: Sequence[Rollout]) -> Rollout:
    """Puts rollouts of one length side by side."""
    if len(rollouts) == 1:
        return rollouts[0]
    arrays = {name: join([getattr(each, name) for each in rollouts], axes.column_axis) for name, axes in AXES.items()}
    starts = np.cumsum([0] + [len(each.slots) for each in rollouts[:-1]])
    arrays["final_index"][:, 1] += starts.repeat([len(each.final_index) for each in rollouts])
    return Rollout(**arrays, episodes=join_episodes([each.episodes for each in rollouts]), **join_notes(rollouts))


class Notes(Protocol):
    """Holds what a rollout has besides arrays."""

    version: int
    policy: str
    env_seconds: float
    inference_seconds: float
    faults: list[str]
    results: list[MatchResult]


def join_notes(rollouts: Sequence[Notes]) -> dict[str, Array]:
    """Returns the fields of a batch that are no arrays."""
    versions = [each.version for each in rollouts]
    return {
        "version": min(versions),
        "mean_version": sum(versions) / len(versions) if len(versions) > 1 else None,
        "policy": rollouts[0].policy,
        "env_seconds": sum([each.env_seconds for each in rollouts]),
        "inference_seconds": sum([each.inference_seconds for each in rollouts]),
        "faults": [fault for each in rollouts for fault in each.faults],
        "results": [result for each in rollouts for result in each.results],
    }


def join(parts: Sequence[Array], axis: int = 0) -> Array:
    """Concatenates arrays, or dicts of them."""
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts], axis) for key in parts[0]}
    return np.concatenate(parts, axis)


def join_episodes(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenates tables of episodes, with NaN where one lacks a column."""
    parts = [part for part in parts if part]
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: np.concatenate([part[key] if key in part else np.full(len(part["return"]), np.nan) for part in parts])
        for key in keys
    }


def _each(change: Callable[[Array], Array], value: Array) -> Array:
    return {key: change(array) for key, array in value.items()} if isinstance(value, dict) else change(value)
