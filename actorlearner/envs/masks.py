"""Reads action masks from wherever an env gives them: its observation, its info or its `action_masks` method."""

import numpy as np

from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.masks import mask_leaf
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.envs.adapters.infos import Infos, entry
from actorlearner.envs.adapters.step_arrays import lists_rows
from actorlearner.errors import EnvFault


def stored_leaves(spaces: Spaces) -> list[Leaf]:
    """Returns the parts of an observation that an adapter is to store for training."""
    if spaces.mask != "observation":
        return spaces.leaves
    return [*spaces.leaves, mask_leaf(spaces)]


def masks_in(infos: Infos, actions: Actions, required: np.ndarray) -> np.ndarray:
    """Returns each env's mask from its info. An env that has none may do anything, unless one is `required` of it."""
    given = entry(infos, MASK, len(required))
    if not lists_rows(given):
        return actions.flat_mask(given, required.shape)
    masks = np.ones((len(required), actions.logits), bool)
    for row, mask in enumerate(given):
        if mask is not None:
            masks[row] = actions.flat_mask(mask)
        elif required[row]:
            raise EnvFault(f"the info has no {MASK}, though it had one after reset.")
    return masks
