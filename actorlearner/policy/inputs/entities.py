"""Reads a Sequence as a set of entities, whose order does not matter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.moments import AllReduce
from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.sequence import SequenceLeaf
from actorlearner.policy.encoders import ACTIVATIONS, MLP, Activation, Encoded, PickableEncoder, pool
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.normalisers import Input, Normalised


@dataclass(frozen=True, kw_only=True)
class Entities(InputSpec):
    can_be_chosen = False
    has_entities = True

    leaf: SequenceLeaf
    parts_as_given: list[bool]  # for each part of an entity, whether it is flags or categories

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return isinstance(leaf, SequenceLeaf)

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        assert isinstance(leaf, SequenceLeaf)
        as_given = [bool(part.sizes) or part.holds_flags for part in leaf.parts]
        return cls(leaf=leaf, normalise=normalise, parts_as_given=as_given)

    def normaliser(self) -> Input:
        return NormalisedEntities(self.leaf, self.parts_as_given) if self.is_standardised else Input(self.leaf)

    def encoder(self, choice: str, config: PolicyConfig) -> nn.Module:
        return EntityEncoder(self.leaf.shape[1], config.hidden, ACTIVATIONS[config.activation])

    def explain(self) -> str:
        return f"sequence of up to {self.leaf.shape[0]} entities, {self.treatment}, pooled without order"


class NormalisedEntities(Normalised):
    """Standardises each feature over all entities, wherever they stand. Flags, categories and padding stay as given."""

    as_given: Tensor

    def __init__(self, leaf: SequenceLeaf, parts_as_given: Sequence[bool]) -> None:
        super().__init__(replace(leaf, shape=leaf.shape[1:]))
        self._leaf = leaf
        as_given = leaf.by_column(parts_as_given, True)
        self.register_buffer("as_given", torch.tensor(as_given), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(self.as_given | (x[..., -1:] == 0), x.float(), super().forward(x).view_as(x))

    def _add(self, rows: np.ndarray, all_reduce: AllReduce, weight: float) -> None:
        entities = rows.reshape(-1, *self.shape)
        super()._add(entities[entities[:, -1] > 0], all_reduce, weight)


class EntityEncoder(PickableEncoder):
    """Encodes each entity of [N, entities, features + 1] alike, and pools them so that their order does not matter."""

    def __init__(self, width: int, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.each = MLP(width - 1, hidden, activation)
        self.pooled = MLP(2 * self.each.features + 1, hidden[-1:], activation)
        self.features = self.pooled.features
        self.entity_features = self.each.features

    def encode(self, entities: Tensor) -> Encoded:
        # Padding that all rows have is left out. On a GPU or in a graph, finding it would cost a changing shape.
        if entities.is_cpu and not torch.compiler.is_compiling():
            entities = entities[:, : max(1, int(entities[..., -1].any(0).sum()))]
        present = entities[..., -1] > 0
        encoded = self.each(entities[..., :-1].flatten(0, 1)).view(-1, entities.shape[1], self.each.features)
        return Encoded(self.pooled(pool(encoded, present)), encoded, present)
