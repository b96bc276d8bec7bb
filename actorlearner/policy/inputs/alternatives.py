"""Reads a OneOf. Each alternative is standardised over the steps in which it was the one."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.data.moments import AllReduce
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.one_of import OneOfLeaf
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.entities import NormalisedEntities, given_as_they_are
from actorlearner.policy.normalisers import Input


@dataclass(frozen=True)
class Alternatives(InputSpec):
    can_be_chosen = False

    leaf: OneOfLeaf

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return isinstance(leaf, OneOfLeaf)

    def normaliser(self) -> Input:
        return NormalisedAlternatives(self.leaf) if self.is_standardised else Input(self.leaf)

    def explain(self) -> str:
        return f"one of {len(self.leaf.alternatives)} alternatives, {self.treatment}"


class NormalisedAlternatives(Input):
    def __init__(self, leaf: OneOfLeaf) -> None:
        super().__init__(leaf)
        normalisers = [NormalisedEntities(each, given_as_they_are(each)) for each in leaf.alternatives]
        self.alternatives = nn.ModuleList(normalisers)
        ends = accumulate(each.shape[1] for each in leaf.alternatives)
        self._places = [(each, slice(end - each.shape[0], end)) for each, end in zip(normalisers, ends, strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([normalise(x[:, place]) for normalise, place in self._places], 1)

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        for normalise, place in self._places:
            normalise.observe(values[..., place], counted, all_reduce)
