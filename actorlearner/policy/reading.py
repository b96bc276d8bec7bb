"""Reads the observations and actions that a user gives to a policy, one or a batch."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces import Spaces
from actorlearner.spaces.observations import MASK, Leaf


@dataclass
class Given:
    """Holds a user's observations as a batch of leaves, with any mask."""

    leaves: dict[str, np.ndarray]
    batched: bool

    @property
    def count(self) -> int:
        return len(next(iter(self.leaves.values())))

    def flags(self, episode_start: Any) -> np.ndarray:
        """Returns [N]: which of them start an episode."""
        flags = np.asarray(False if episode_start is None else episode_start, bool).ravel()
        if len(flags) not in (1, self.count):
            raise UsageError(f"episode_start has {len(flags)} entries, but there are {self.count} observations.")
        return np.zeros(self.count, bool) | flags


def read_observations(
    spaces: Spaces, obs: Any, masks: Any, caller: str, for_critic: bool = False, needs_mask: bool = True
) -> Given:
    """Checks observations against the spaces. Keys that only the critic sees are left out, unless `for_critic`."""
    leaves = spaces.leaves if for_critic else spaces.actor_leaves
    try:
        batch = leaves[0].batch_of(leaves[0].pick(obs))
        raw = {leaf.key: _checked(leaf, obs, batch) for leaf in leaves}
        if masks is None and spaces.mask == "observation" and needs_mask:
            if MASK not in obs:
                raise EnvFault(f"observation[{MASK!r}] is missing, but its space has it.")
            masks = obs[MASK]
        if masks is not None:
            raw[MASK] = np.atleast_2d(spaces.actions.flat_mask(masks, batch))
            if spaces.actions.nothing_legal(raw[MASK]).any():
                raise EnvFault("the action mask allows nothing.")
        elif spaces.mask and needs_mask:
            warnings.warn(f"this policy was trained with action masks: pass `action_masks` to {caller}.", stacklevel=4)
    except (EnvFault, ValueError) as error:
        advice = "It takes observations as the env gives them, without the info."
        if leaves[0].path and isinstance(obs, list):
            advice = "A batch of nested observations is one such observation, with a batch at each key."
        raise UsageError(f"{caller}: {error} {advice}") from None
    return Given(raw, bool(batch))


def read_actions(spaces: Spaces, actions: Any, given: Given) -> dict[str, np.ndarray]:
    """Returns an action for each observation as a rollout holds it. One that its mask forbids is refused."""
    try:
        taken = spaces.actions.from_env(actions, given.count)
    except EnvFault as error:
        raise UsageError(f"log_prob: {error}") from None
    if MASK in given.leaves:
        logits = taken["discrete"] + [choice.start for choice in spaces.actions.choices]
        if len(rows := np.flatnonzero(~np.take_along_axis(given.leaves[MASK], logits, 1).all(1))):
            raise UsageError(f"log_prob: the mask forbids the action in row {rows[0]}, so its probability is zero.")
    return taken


def _checked(leaf: Leaf, obs: Any, batch: tuple[int, ...]) -> np.ndarray:
    array = leaf.check(leaf.pick(obs), batch).astype(leaf.dtype).reshape(-1, *leaf.shape)
    if leaf.outside(array).any():
        raise EnvFault(f"{leaf.name} lies outside its space.")
    return array
