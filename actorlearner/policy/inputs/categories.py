"""Reads Discrete and MultiDiscrete observations as one-hot vectors."""

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.spaces.observations import Leaf
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.normalisers import Input


class Categories(InputSpec):
    can_be_chosen = False
    is_flat = True

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        return bool(leaf.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.leaf.sizes),)

    def normaliser(self) -> Input:
        return OneHot(self.leaf)

    def explain(self) -> str:
        return f"{'categories' if self.leaf.shape else 'category'}, one-hot"


class OneHot(Input):
    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__(leaf)
        self.sizes = leaf.sizes
        self.shape = (sum(leaf.sizes),)
        offsets = np.cumsum((0, *leaf.sizes[:-1])) - np.array(leaf.starts)
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        index = x.reshape(x.shape[0], -1).long() + self.offsets
        return torch.zeros(x.shape[0], *self.shape, device=x.device).scatter_(1, index, 1.0)
