"""Reads the observations and actions that a user gives to a policy, one or a batch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from actorlearner.data.spaces import AGENT, MASK_PLACES, Role, Spaces, listed
from actorlearner.data.spaces.masks import mask_leaf
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.errors import EnvFault, UsageError, suggestion


@dataclass
class Given:
    """Holds a user's observations as a batch of leaves, with any mask and any input for the agent."""

    leaves: dict[str, np.ndarray]
    batched: bool

    @property
    def count(self) -> int:
        return len(next(iter(self.leaves.values())))

    def flags(self, episode_start: object) -> np.ndarray:
        """Returns [N]: which of them start an episode."""
        flags = np.asarray(False if episode_start is None else episode_start, bool).ravel()
        if len(flags) not in (1, self.count):
            raise UsageError(f"episode_start has {len(flags)} entries, but there are {self.count} observations.")
        return np.zeros(self.count, bool) | flags


def read_observations(
    spaces: Spaces,
    obs: object,
    masks: object,
    agent: object,
    caller: str,
    for_critic: bool = False,
    needs_mask: bool = True,
) -> Given:
    """Checks observations against the spaces. Keys that only the critic sees are left out, unless `for_critic`."""
    leaves = spaces.leaves if for_critic else spaces.actor_leaves
    try:
        batch = leaves[0].batch_of(leaves[0].pick(obs))
        raw = {leaf.key: _checked(leaf, obs, batch) for leaf in leaves}
        if masks is None and spaces.mask == "observation" and needs_mask:
            if not isinstance(obs, Mapping) or MASK not in obs:
                raise EnvFault(f"observation[{MASK!r}] is missing, but its space has it.")
            masks = mask_leaf(spaces).check(obs[MASK], batch)
        if masks is not None:
            raw[MASK] = np.atleast_2d(spaces.actions.flat_mask(masks, batch))
            if spaces.actions.nothing_legal(raw[MASK]).any():
                raise EnvFault("the action mask allows nothing.")
    except UsageError as error:
        raise UsageError(f"{caller}: {error}") from None
    except (EnvFault, ValueError) as error:
        advice = "It takes observations as the env gives them, without the info."
        if leaves[0].path and isinstance(obs, list):
            advice = "A batch of nested observations is one such observation, with a batch at each key."
        raise UsageError(f"{caller}: {error} {advice}") from None
    if spaces.mask and needs_mask and MASK not in raw:
        place = MASK_PLACES[spaces.mask]
        raise UsageError(
            f"{caller}: this policy has only ever chosen among legal actions, so it needs the action mask. "
            f"The env keeps that in {place}: pass action_masks={place}."
        )
    given = Given(raw, bool(batch))
    if spaces.role and spaces.agent_ids:
        raw[AGENT] = _agent_rows(spaces.role, agent, given.count, caller)
    return given


def read_actions(spaces: Spaces, actions: object, given: Given) -> dict[str, np.ndarray]:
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


def _agent_rows(role: Role, agent: object, count: int, caller: str) -> np.ndarray:
    """Returns the input of one agent, or of one for each observation, [N, agents]. None is the average agent."""
    names = [agent] * count
    if isinstance(agent, list | tuple | np.ndarray) and str(agent) not in role.agent_ids:
        names = list(agent)
    if len(names) != count:
        raise UsageError(f"{caller}: agent has {len(names)} names, but there are {count} observations.")
    for name in names if agent is not None else ():
        if str(name) not in role.agent_ids:
            hint = suggestion(str(name), role.agent_ids)
            raise UsageError(f"{caller}: this policy plays {listed(role.agent_ids)}, and no agent {name!r}.{hint}")
    return np.stack([role.id_of(name) for name in names])


def _checked(leaf: Leaf, obs: object, batch: tuple[int, ...]) -> np.ndarray:
    value = leaf.pick(obs)
    leaf = leaf.with_room_for(value, batch)  # a network that pools takes more entities than training had room for
    array = leaf.check(value, batch).astype(leaf.dtype, order="C").reshape(-1, *leaf.shape)
    if leaf.outside(array).any():
        raise EnvFault(f"{leaf.name} lies outside its space.")
    if array.dtype.kind == "f" and (faulty := leaf.faulty(array)).any():
        row = f" in row {faulty.nonzero()[0][0]}" if batch else ""
        value = array[faulty][0]
        raise UsageError(f"{leaf.name} holds {'NaN' if np.isnan(value) else value}{row}, which is not in its space.")
    return array
