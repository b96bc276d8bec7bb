"""Stores a text as a number for each of its words, in order."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from actorlearner.data.spaces.description import Path
from actorlearner.data.spaces.observations import Leaf, key_of
from actorlearner.data.spaces.storage import Room
from actorlearner.errors import EnvFault

SPACE = spaces.Text
BITS = 24  # of the number of a word
_HASHES = 2**BITS
_LEAST_ROOM = 64  # words
# Chinese and Japanese have no spaces, so each of their characters is a word. So is each mark of punctuation.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")


def describe(space: Space) -> dict[str, object]:
    return {}


def rebuild(data: Mapping[str, Any]) -> spaces.Text:
    return spaces.Text(1)


def leaves(space: Space, path: Path, room: Room) -> tuple[list[Leaf], list[str]]:
    shape = (max(_LEAST_ROOM, room.entities),)
    return [TextLeaf(key_of(path), shape, np.dtype(np.int32), path, low=0, high=_HASHES - 1)], []


@lru_cache(4096)
def _hashes(text: str) -> np.ndarray:
    words = (word.encode(errors="replace") for word in _WORD.findall(text))
    return np.array([zlib.crc32(word) % _HASHES or 1 for word in words], np.int32)


class TextLeaf(Leaf):
    padding = (
        "A text has a number for each word and each mark of punctuation, and then zeros. The number is the low 24 bits "
        "of the CRC-32 of its UTF-8, or 1 if those are 0."
    )

    def batch_of(self, value: Any) -> tuple[int, ...]:
        return (len(value),) if isinstance(value, list | tuple | np.ndarray) else ()

    def with_room_for(self, value: Any, batch: tuple[int, ...]) -> Self:
        return replace(self, shape=(max([*self.shape, *(len(self._words(x)) for x in (value if batch else [value]))]),))

    def sample(self, count: int, rng: np.random.Generator) -> object:
        return [" ".join(rng.choice(list("abcdef"), length)) for length in rng.integers(9, size=count)]

    def check(self, value: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        if batch:
            if self.batch_of(value) != batch:
                raise EnvFault(f"{self.name} must have a text for each of {batch[0]} envs.")
            return np.stack([self.check(each) for each in value])
        words, padded = self._words(value), np.zeros(self.shape, self.dtype)
        if len(words) > len(padded):
            raise EnvFault(
                f"{self.name} has {len(words)} words, but --max-entities is what gives room for more than "
                f"{len(padded)}. Raise it, or leave the text out with --ignore-keys {self.key}."
            )
        padded[: len(words)] = words
        return padded

    def _words(self, value: object) -> np.ndarray:
        if not isinstance(value, str):
            raise EnvFault(f"{self.name} is a {type(value).__name__}, but its space says that it is text.")
        return _hashes(value)
