"""Reads the rows of a table that the user has padded as a set of entities. A row of zeros is padding."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.moments import AllReduce
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.sequence import SequenceLeaf
from actorlearner.errors import UsageError
from actorlearner.policy.inputs.entities import Entities, NormalisedEntities
from actorlearner.policy.normalisers import Input


@dataclass(frozen=True, kw_only=True)
class Set(Entities):
    can_be_chosen = True

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return False

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        if len(leaf.shape) != 2 or leaf.sizes:
            raise UsageError(f"{leaf.name} has shape {leaf.shape}, and a set is a Box of [rows, features].")
        return cls(leaf=leaf, normalise=normalise, flags=leaf.holds_flags, parts_as_given=[leaf.holds_flags])

    def attached(self, frames: int) -> Self:
        return replace(self, leaf=TableLeaf(**vars(self.leaf)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape[0], self.leaf.shape[1] + 1

    def normaliser(self) -> Input:
        row = Leaf(self.leaf.key, self.leaf.shape[1:], self.leaf.dtype)
        leaf = SequenceLeaf(row.key, self.shape, row.dtype, parts=(row,), stacks_tuples=False)
        return Rows(leaf, NormalisedEntities(leaf, self.parts_as_given) if self.is_standardised else Input(leaf))

    def present(self, stored: Tensor) -> Tensor:
        return (stored != 0).any(-1)

    def explain(self) -> str:
        return f"set of up to {self.leaf.shape[0]} rows, {self.treatment}; a row of zeros is padding"


class TableLeaf(Leaf):
    """Lets `predict` take a table with more rows than training had."""

    def with_room_for(self, value: Any, batch: tuple[int, ...]) -> Self:
        rows = np.shape(value)[len(batch) : len(batch) + 1]
        if not rows or rows == self.shape[:1]:
            return self
        low, high = (np.broadcast_to(side, self.shape) for side in (self.low, self.high))
        return replace(self, shape=(*rows, self.shape[1]), low=low.min(0), high=high.max(0))


class Rows(Input):
    """Ends each row with whether it is an entity, as a Sequence is stored, and then normalises it as one."""

    def __init__(self, leaf: SequenceLeaf, entities: Input) -> None:
        super().__init__(leaf)
        self.entities = entities

    def forward(self, x: Tensor) -> Tensor:
        return self.entities(torch.cat([x, (x != 0).any(-1, keepdim=True).to(x.dtype)], -1))

    def observe(self, values: np.ndarray, counted: np.ndarray, all_reduce: AllReduce) -> None:
        rows = as_array(values)
        self.entities.observe(np.concatenate([rows, rows.any(-1, keepdims=True)], -1), counted, all_reduce)
