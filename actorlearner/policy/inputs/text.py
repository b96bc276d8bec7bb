"""Reads a text as a set of phrases: each word with its neighbours and its place. No language model is involved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.moments import AllReduce, Moments
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.text import BITS, TextLeaf
from actorlearner.policy.encoders import ACTIVATIONS, has_free_shapes
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.entities import Entities, EntityEncoder
from actorlearner.policy.normalisers import Input

_FILTER = (4093, 4091)  # a word is known if its number, divided by each of these primes, leaves a remainder that is
_PHRASE = 3 * BITS + 1  # floats: the bits of three words' numbers, and the place
_FEATURES = 32


@dataclass(frozen=True, kw_only=True)
class Text(Entities):
    can_be_picked = False

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return isinstance(leaf, TextLeaf)

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        return cls(leaf=leaf, normalise=False, parts_as_given=[], relates=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape[0], _PHRASE + 1

    def normaliser(self) -> Input:
        return KnownWords(self.leaf)

    def entity_encoder(self, others: Sequence[InputSpec], context: int, config: PolicyConfig) -> nn.Module:
        return EntityEncoder(_PHRASE, [*config.hidden[:1], _FEATURES], ACTIVATIONS[config.activation], False)

    def explain(self) -> str:
        return f"text of up to {self.leaf.shape[0]} words, read in order once it has been seen to change"


class KnownWords(Input):
    """Makes phrases of the words that training has seen. It drops all words while the text has never changed."""

    seen: Tensor  # a Bloom filter
    varies: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self._checksums = Moments(1)
        self.register_buffer("seen", torch.zeros(sum(_FILTER), dtype=torch.bool))
        self.register_buffer("varies", torch.zeros((), dtype=torch.bool))

    @property
    def is_silent(self) -> bool:
        return self.varies.is_cpu and not self.varies.item()

    def forward(self, x: Tensor) -> Tensor:
        words = x.long()
        known = (words > 0) & self.varies & self.seen[words % _FILTER[0]] & self.seen[_FILTER[0] + words % _FILTER[1]]
        places = (known.long().cumsum(1) - 1).clamp(min=0)
        words = torch.zeros_like(words).scatter_add(1, places, words * known)
        phrases = _phrases(words[:, : max(1, int(words.any(0).sum()))] if has_free_shapes(words) else words)
        return functional.pad(phrases, (0, 0, 0, x.shape[1] - phrases.shape[1]))

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        texts = values[:-1] if len(values) > len(counted) else values
        texts = as_array(texts)[as_array(counted)]
        words = np.union1d(texts, [1])  # the word of the made-up texts, on which the kernels are tried
        hits = np.zeros(len(self.seen))
        hits[words % _FILTER[0]] = hits[_FILTER[0] + words % _FILTER[1]] = 1
        self.seen |= torch.from_numpy(all_reduce(hits) > 0).to(self.seen.device)
        self._checksums.add((texts @ np.arange(1, texts.shape[1] + 1) % 65521)[:, None].astype(float), all_reduce)
        self.varies |= bool(self._checksums.variance[0] * self._checksums.count > 0.1)

    def get_extra_state(self) -> dict[str, Any]:
        return self._checksums.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._checksums.restore(state)


def _phrases(words: Tensor) -> Tensor:
    """Returns an entity's row for each of `words` [N, slots], with a word's bits as -1 and 1."""
    there = (words > 0)[..., None].float()
    bits = words[..., None] // 2 ** torch.arange(BITS, device=words.device) % 2
    codes = functional.pad((2 * bits - 1) * there, (0, 0, 1, 1))
    place = there.cumsum(1) / there.sum(1, keepdim=True).clamp(min=1)
    return torch.cat([codes[:, :-2], codes[:, 1:-1], codes[:, 2:], 2 * place - 1, there], 2) * there
