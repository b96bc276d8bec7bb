"""Reads the action mask that is part of an observation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import walk
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.errors import EnvFault


@dataclass(frozen=True, kw_only=True)
class MaskLeaf(Leaf):
    """Stores the mask flat, in whichever form the env gives it. Of a stack of `frames`, the newest applies."""

    actions: Actions

    def check(self, value: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        return self.actions.flat_mask(self._newest(value, batch) if self.frames > 1 else value, batch)

    def _newest(self, value: object, batch: tuple[int, ...]) -> object:
        if isinstance(value, Mapping):
            return {key: self._newest(part, batch) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(self._newest(part, batch) for part in value)
        if (stack := as_array(value)).shape[: len(batch) + 1] != (*batch, self.frames):
            raise EnvFault(f"{self.name} has shape {stack.shape}, but its space has a stack of {self.frames} masks.")
        return stack.take(-1, len(batch))


def mask_leaf(spaces: Spaces) -> MaskLeaf:
    """Returns the leaf of the observation's mask, which a wrapper that stacks frames has stacked with the rest."""
    shapes = [part.shape or () for path, part in walk(spaces.observation_space) if path[:1] == (MASK,)]
    logits = spaces.actions.logits
    stacked = all(len(shape) > 1 and shape[0] == spaces.frames for shape in shapes)
    frames = spaces.frames if stacked and sum(map(math.prod, shapes)) != logits else 1
    return MaskLeaf(MASK, (logits,), np.dtype(bool), (MASK,), frames=frames, actions=spaces.actions)
