"""Reads a text word by word, in order. The words are learned from the task alone, with no language model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.moments import AllReduce, Moments
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.text import TextLeaf
from actorlearner.policy.encoders import ACTIVATIONS, MLP, Activation, has_free_shapes
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.normalisers import Input

_FILTER = (4093, 4091)  # a word is known if its number, divided by each of these primes, leaves a remainder that is
_DIGITS = 4  # a word's vector is the sum of one for each digit of its number
_BASE = 64
_WORD_WIDTH = 16
_FEATURES = 32


class Text(InputSpec):
    can_be_chosen = False

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return isinstance(leaf, TextLeaf)

    def normaliser(self) -> Input:
        return KnownWords(self.leaf)

    def encoder(self, choice: str, config: PolicyConfig) -> nn.Module:
        return TextEncoder(ACTIVATIONS[config.activation])

    def explain(self) -> str:
        return f"text of up to {self.leaf.shape[0]} words, read in order once it has been seen to change"


class KnownWords(Input):
    """Drops the words that training has never seen, and closes the gaps. It drops all while the text never changed."""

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
        return torch.zeros_like(words).scatter_add(1, places, words * known).float()

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        texts = values[:-1] if len(values) > len(counted) else values
        texts = as_array(texts)[as_array(counted)]
        words = np.unique(texts)
        hits = np.zeros(len(self.seen))
        hits[words % _FILTER[0]] = hits[_FILTER[0] + words % _FILTER[1]] = 1
        self.seen |= torch.from_numpy(all_reduce(hits) > 0).to(self.seen.device)
        self._checksums.add((texts @ np.arange(1, texts.shape[1] + 1) % 65521)[:, None].astype(float), all_reduce)
        self.varies |= bool(self._checksums.variance[0] * self._checksums.count > 0.1)

    def get_extra_state(self) -> dict[str, Any]:
        return self._checksums.state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._checksums.restore(state)


class TextEncoder(nn.Module):
    """Encodes each word with its two neighbours and its place, and takes the maximum. No words give zeros."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.digits = nn.Embedding(_DIGITS * _BASE, _WORD_WIDTH)
        self.phrases = MLP(3 * _WORD_WIDTH + 1, [_FEATURES], activation)
        self.features = _FEATURES

    def forward(self, words: Tensor) -> Tensor:
        if has_free_shapes(words):
            words = words[:, : max(1, int(words.any(0).sum()))]
        there = (words > 0)[..., None]
        digits = torch.stack([words.long() // _BASE**n % _BASE + n * _BASE for n in range(_DIGITS)], 2)
        vectors = functional.pad(self.digits(digits).sum(2) * there, (0, 0, 1, 1))
        place = there.cumsum(1) / there.sum(1, keepdim=True).clamp(min=1)
        phrases = self.phrases(torch.cat([vectors[:, :-2], vectors[:, 1:-1], vectors[:, 2:], 2 * place - 1], 2))
        return phrases.masked_fill(~there, -torch.inf).amax(1).masked_fill(~there[:, 0], 0)
