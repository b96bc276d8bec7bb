"""Fits a policy to more entities than it was trained with. The built-in weights do not depend on their number."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.description import describe
from actorlearner.data.spaces.observations import MASK
from actorlearner.errors import EnvFault, UsageError
from actorlearner.policy.inputs.entities import Entities
from actorlearner.policy.picks import Picks, sizes_for

if TYPE_CHECKING:
    from actorlearner.policy.policy import Policy


def for_observation(policy: "Policy", obs: object, masks: object) -> "Policy":
    """Returns the policy or, if its picks must name more entities, a view of its weights that can."""
    if not policy.picks.is_strict or policy.blueprint.config.policy is not None:
        return policy
    masks = obs.get(MASK) if masks is None and isinstance(obs, Mapping) else masks
    counts = {}
    for leaf in policy.spaces.leaves:
        if any(pick["key"] == leaf.key for pick in policy.picks.decided):
            try:
                value = leaf.pick(obs)
                bare = replace(leaf, shape=(0, *leaf.shape[1:]), low=0, high=0) if leaf.is_padded else leaf
                counts[leaf.key] = bare.with_room_for(value, leaf.batch_of(value)).shape[0]
            except (EnvFault, ValueError):  # whoever reads the observation next says what is wrong with it
                return policy
    is_flat = isinstance(masks, np.ndarray) or (isinstance(masks, list) and len(policy.spaces.actions.sizes) == 1)
    if not (sizes := sizes_for(policy.picks, counts, np.shape(masks)[-1] if is_flat else 0)):  # type: ignore[arg-type]
        return policy

    spaces, network, view = copy(policy.spaces), copy(policy.network), copy(policy)
    spaces.actions = policy.spaces.actions.resized(sizes)
    picks = Picks(policy.picks.decided, spaces.actions)
    head = type(policy.head)(spaces.actions, None).to(policy.device)
    head.log_std = policy.head.log_std
    head.picks = picks if picks.extra else None
    # A copy shares the table of its modules, so the new ones are put in front of it.
    vars(network).update(picks=picks)
    vars(view).update(spaces=spaces, network=network, head=head, picks=picks)
    return view


def naming_every_slot(policy: "Policy") -> "Policy":
    """Returns a policy whose picks can name all the entities that it has room for, unless a mask fixes their size."""
    ours = policy.blueprint.spaces
    if not policy.picks.is_strict or ours.mask or policy.blueprint.config.policy is not None:
        return policy
    sizes = sizes_for(policy.picks, {leaf.key: leaf.shape[0] for leaf in policy.leaves if leaf.shape}, 0)
    actions = ours.actions.resized(sizes).space
    return for_spaces(policy, Spaces(ours.observation_space, actions, None, ours.frames, ours.role, **ours.room))


def suits(policy: "Policy", spaces: Spaces) -> bool:
    """Says whether an env's spaces differ from a policy's only in how many entities they hold, and can pick."""
    ours = policy.blueprint.spaces
    sets = {spec.leaf.key for spec in policy.specs if isinstance(spec, Entities)}
    layouts = [
        [(leaf.key, leaf.dtype, leaf.sizes, leaf.shape[leaf.key in sets :]) for leaf in each.leaves]
        for each in (ours, spaces)
    ]
    if not sets or layouts[0] != layouts[1] or len(ours.actions.sizes) != len(spaces.actions.sizes):
        return False
    sizes = {pick["choice"]: spaces.actions.sizes[pick["choice"]] for pick in policy.picks.decided if pick["strict"]}
    has_other_sizes = sizes != {choice: ours.actions.sizes[choice] for choice in sizes}
    has_other_sizes |= [leaf.shape for leaf in ours.leaves] != [leaf.shape for leaf in spaces.leaves]
    actions = describe(ours.actions.resized(sizes).space, declared=True)
    return has_other_sizes and ours.mask == spaces.mask and actions == spaces.describe()["action"]


def for_spaces(policy: "Policy", spaces: Spaces) -> "Policy":
    """Returns a plain copy for spaces that it `suits`."""
    with torch.random.fork_rng(devices=[]):
        larger = type(policy)(replace(policy.blueprint, spaces=spaces))
    try:
        larger.load_state_dict(policy.state_dict())
    except RuntimeError:
        raise UsageError(
            f"the env has more entities than the {policy.spaces.max_entities} that this policy's own network was "
            "built for. Train it with a larger --max-entities, or have it pool the entities."
        ) from None
    larger.duelling = policy.duelling
    larger.samples = policy.samples
    larger.record = policy.record
    return larger.to(policy.device).eval()


def with_room(policy: "Policy", room: Mapping[str, object]) -> "Policy":
    """Returns a plain copy whose rollouts have this room for entities and edges."""
    return for_spaces(policy, Spaces.rebuild({**policy.blueprint.spaces.describe(), **room}))
