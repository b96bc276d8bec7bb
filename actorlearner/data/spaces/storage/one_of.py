"""Stores a OneOf as one vector, in which each alternative has its own place."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces

from actorlearner.data.spaces import description
from actorlearner.data.spaces.description import Path, spell
from actorlearner.data.spaces.observations import Leaf, key_of, leaves_of
from actorlearner.data.spaces.storage import Room
from actorlearner.data.spaces.storage.sequence import SequenceLeaf
from actorlearner.errors import EnvFault

SPACE = spaces.OneOf


def describe(space: spaces.OneOf) -> dict[str, object]:
    return {"alternatives": [description.describe(each) for each in space.spaces]}


def rebuild(data: Mapping[str, Any]) -> spaces.OneOf:
    return spaces.OneOf([description.rebuild(each) for each in data["alternatives"]])


def leaves(space: spaces.OneOf, path: Path, room: Room) -> tuple[list[Leaf], list[str]]:
    found = [leaves_of(each, None, f"{spell('observation', path)}[1]") for each in space.spaces]
    alternatives = tuple(SequenceLeaf.of(parts, path, 1) for parts, _ in found)
    low, high = (np.concatenate([getattr(each, side) for each in alternatives]) for side in ("low", "high"))
    dtype = np.result_type(*(each.dtype for each in alternatives))
    leaf = OneOfLeaf(key_of(path), low.shape, dtype, path, low=low, high=high, alternatives=alternatives)
    return [leaf], [name for _, left_out in found for name in left_out]


@dataclass(frozen=True, kw_only=True)
class OneOfLeaf(Leaf):
    padding = "A OneOf has each alternative in turn: its features and then a 1, or as many zeros if it is not the one."

    alternatives: tuple[SequenceLeaf, ...]  # each is a sequence of one entity or none

    def batch_of(self, value: Any) -> tuple[int, ...]:
        return (len(value),) if isinstance(value, list | tuple) and not _is_pair(value) else ()

    def sample(self, count: int, rng: np.random.Generator) -> object:
        chosen = rng.integers(len(self.alternatives), size=count).tolist()
        return [(index, _only(self.alternatives[index].sample(1, rng)[0])) for index in chosen]

    def check(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        if batch:
            if self.batch_of(value) != batch:
                raise EnvFault(f"{self.name} must have a pair for each of {batch[0]} envs.")
            return np.stack([self.check(each) for each in value])
        if not (_is_pair(value) and 0 <= value[0] < len(self.alternatives)):
            raise EnvFault(f"{self.name} must be a pair: the number of one of its alternatives, and then its value.")
        parts = [each.check([value[1]] if index == value[0] else []) for index, each in enumerate(self.alternatives)]
        return np.concatenate(parts, 1)[0]


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[0], Integral)


def _only(batch: Any) -> object:
    """Returns the one value of a batch that is nested in dicts."""
    return {key: _only(part) for key, part in batch.items()} if isinstance(batch, dict) else batch[0]
