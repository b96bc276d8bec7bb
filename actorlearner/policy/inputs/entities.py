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
from actorlearner.policy.encoders import ACTIVATIONS, MLP, Activation, for_each_entity, pool, trimmed
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.normalisers import Input, Normalised


@dataclass(frozen=True, kw_only=True)
class Entities(InputSpec):
    """Is also the parent of every kind whose floats are a padded row for each of many: [N, slots, features + 1]."""

    can_be_chosen = False
    can_be_picked = True

    parts_as_given: list[bool]  # for each part of an entity, whether it is flags or categories
    relates: bool = True  # whether entities see the flat rest of the observation, and the runners-up are pooled too

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return type(leaf) is SequenceLeaf

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        assert isinstance(leaf, SequenceLeaf)
        return cls(leaf=leaf, normalise=normalise, parts_as_given=given_as_they_are(leaf))

    def normaliser(self) -> Input:
        assert isinstance(self.leaf, SequenceLeaf)
        return NormalisedEntities(self.leaf, self.parts_as_given) if self.is_standardised else Input(self.leaf)

    def present(self, stored: Tensor) -> Tensor:
        """Returns which slots of a batch of stored values have an entity, [N, slots]."""
        return stored[..., -1] > 0

    def entity_encoder(self, others: Sequence[InputSpec], context: int, config: PolicyConfig) -> nn.Module:
        """Builds the module that takes this leaf, its value's `others`, and then so many floats of context or None."""
        return EntityEncoder(self.shape[1] - 1 + context, config.hidden, ACTIVATIONS[config.activation], self.relates)

    def explain(self) -> str:
        return f"sequence of up to {self.leaf.shape[0]} entities, {self.treatment}, pooled without order"


def given_as_they_are(leaf: SequenceLeaf) -> list[bool]:
    return [bool(part.sizes) or part.holds_flags for part in leaf.parts]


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


class EntityEncoder(nn.Module):
    """Encodes each entity of [N, entities, features + 1] alike, and pools them so that their order does not matter."""

    def __init__(self, inputs: int, hidden: Sequence[int], activation: Activation, runners_up: bool) -> None:
        super().__init__()
        self.runners_up = runners_up
        self.each = MLP(inputs, hidden, activation)
        self.pooled = MLP((2 + runners_up) * self.each.features + 1, hidden[-1:], activation)
        self.features = self.pooled.features

    def forward(self, entities: Tensor, context: Tensor | None = None) -> Tensor:
        entities = trimmed(entities)
        encoded = for_each_entity(self.each, entities, context)
        return self.pooled(pool(encoded, entities[..., -1] > 0, self.runners_up))
