"""Reads the arguments of what users ask of a policy, for one observation or a batch, and refuses wrong ones."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.spaces import AGENT, MASK_PLACES, Role, Spaces, listed, mask_leaf
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.errors import EnvFault, UsageError, suggestion
from actorlearner.policy import feedback, resizing, step
from actorlearner.policy.custom import CustomHead
from actorlearner.policy.heads import EpsilonGreedy, Head, bounded
from actorlearner.policy.runner import Carry

if TYPE_CHECKING:
    from actorlearner.policy.policy import Policy

State = tuple[np.ndarray, ...]  # the core's, the frame stacks, and the last action
log = logging.getLogger(__name__)
_MOST_QUERIES = 10  # in a row, whose states are dropped, that may still be questions about first steps
_MOST_FIRST_STEPS = 1024  # in a row, whose states are all kept, that may still be those of as many envs or agents
# Agents have parts of their own if the chance of an action, or a continuous one from -1 to 1, differs by more than
# this on average. Those that only happen to differ stay below it, so that no rare observation ends a program.
_MOST_DIFFERENCE = 0.8


class Query:
    """Holds the arguments of one call. `leaves` has the observations as a batch, with any mask and agent's input."""

    def __init__(
        self,
        policy: "Policy",
        caller: str,
        obs: object,
        episode_start: object,
        masks: object,
        agent: object,
        reward: object,
        for_critic: bool = False,
    ) -> None:
        """Checks the arguments. Keys that only the critic sees are left out, unless `for_critic`."""
        self.policy = policy = resizing.for_observation(policy, obs, masks)
        spaces = policy.spaces
        needs_mask = not for_critic or isinstance(policy.head, EpsilonGreedy)  # whose value is its best action's
        leaves = spaces.leaves if for_critic else spaces.actor_leaves
        self.leaves, self.batched = _read(spaces, leaves, obs, masks, needs_mask, caller)
        self.count = len(self.leaves[leaves[0].key])
        if spaces.role and spaces.agent_ids:
            self.leaves[AGENT] = _agent_rows(spaces.role, agent, self.count, caller)
        flags = np.asarray(False if episode_start is None else episode_start, bool).ravel()
        if len(flags) not in (1, self.count):
            raise UsageError(f"episode_start has {len(flags)} entries, but there are {self.count} observations.")
        self.first = np.zeros(self.count, bool) | flags
        self._reward = reward
        self._caller = caller
        self._marks_starts = episode_start is not None
        self._unnamed_agents = spaces.agent_ids if agent is None and not for_critic else ()

    def step_inputs(self, state: State | None) -> tuple[dict[str, np.ndarray], Carry, np.ndarray]:
        """Returns the observations, the carry that a user's `state` holds, and which rows start an episode."""
        policy = self.policy
        carry = step.blank(policy, self.count) if state is None else self._carry(state)
        first = self.first | (state is None)
        self.leaves |= self._rewards(first)
        if agents := self._unnamed_agents:  # the step runs for each of them, to see whether they act alike
            rows = np.arange(self.count).repeat(len(agents))
            each = {key: array[rows] for key, array in self.leaves.items()}
            each[AGENT] = np.tile(np.eye(len(agents), dtype=np.float32), (self.count, 1))
            output, mask, _ = step.run(policy, each, carry.rows(rows), first[rows])
            policy.omissions.note_no_agent(agents, policy.head, bounded(output.outputs), mask)
        return self.leaves, carry, first

    def _carry(self, state: State) -> Carry:
        if len(state[0]) != self.count:
            raise UsageError(f"the state is for {len(state[0])} envs, but there are {self.count} observations.")
        if np.isnan(state[0][~self.first]).any():
            raise UsageError("the state holds NaN. Pass the one that predict returned, or None at an episode's start.")
        core, *rest = (torch.tensor(each, device=self.policy.device) for each in state)
        keys = [leaf.key for leaf in self.policy.feedback_leaves if leaf.key != feedback.REWARD]
        stacks = len(rest) - len(keys)
        return Carry(core.float(), tuple(rest[:stacks]), dict(zip(keys, rest[stacks:], strict=True)))

    def _rewards(self, first: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the leaf of the rewards that came with the observations, if the policy sees them."""
        if feedback.REWARD not in self.policy.input_of:
            return {}
        if self._reward is None and not first.all():
            raise UsageError(f"{self._caller}: this policy sees its last reward. Pass it, as in reward=reward.")
        given = np.asarray(0.0 if self._reward is None else self._reward, np.float32).ravel()
        if len(given) not in (1, self.count) or not np.isfinite(rewards := np.where(first, 0, given)).all():
            raise UsageError(f"{self._caller}: reward must be a finite number for each of {self.count} observations.")
        return {feedback.REWARD: rewards[:, None]}

    def in_order(self, actions: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], Tensor | None]:
        """Prepares the observations as consecutive steps with these flat actions. Returns the core's resets too."""
        policy = self.policy
        stacks = policy.frontend.blank_stacks(1)
        if (stacks or policy.state_size) and not self._marks_starts and self.count > 1:
            raise UsageError("this policy has memory, so log_prob needs episode_start, with the steps in order.")
        first = np.append(True, self.first[1:])
        prepared = step.observe_in_order(policy, self.leaves | self._rewards(first), dict(actions), first)
        return prepared, torch.from_numpy(np.roll(first, -1)[:, None]) if policy.state_size else None

    def read_actions(self, actions: object) -> dict[str, np.ndarray]:
        """Returns an action for each observation as a rollout holds it. One that its mask forbids is refused."""
        known = self.policy.spaces.actions
        try:
            taken = known.from_env(actions, self.count)
        except EnvFault as error:
            raise UsageError(f"log_prob: {error}") from None
        if MASK in self.leaves and len(rows := np.flatnonzero(~known.is_legal(taken, self.leaves[MASK]))):
            raise UsageError(f"log_prob: the mask forbids the action in row {rows[0]}, so its probability is zero.")
        return taken


def _read(
    spaces: Spaces, leaves: list[Leaf], obs: object, masks: object, needs_mask: bool, caller: str
) -> tuple[dict[str, np.ndarray], bool]:
    """Returns these leaves of `obs` and any mask as a batch, and whether they came as one."""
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
    return raw, bool(batch)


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
    # A network that pools takes more entities than training had room for.
    return checked(leaf.with_room_for(value, batch), value, batch)


def checked(leaf: Leaf, value: object, batch: tuple[int, ...]) -> np.ndarray:
    """Returns a user's values of a leaf as it is stored, [N, ...], or refuses those that are not of its space."""
    array = leaf.check(value, batch).astype(leaf.dtype, order="C").reshape(-1, *leaf.shape)
    if leaf.outside(array).any():
        raise EnvFault(f"{leaf.name} lies outside its space.")
    if array.dtype.kind == "f" and (faulty := leaf.faulty(array)).any():
        row = f" in row {faulty.nonzero()[0][0]}" if batch else ""
        value = array[faulty][0]
        raise UsageError(f"{leaf.name} holds {'NaN' if np.isnan(value) else value}{row}, which is not in its space.")
    return array


class Omissions:
    """Notices when calls to one policy leave out the state or the agent, and refuses those that would play wrongly."""

    def __init__(self) -> None:
        self._unreturned: list[weakref.ref] = []  # the states given out since one was last passed back
        self._differences = np.zeros(2)  # their sum and their number, over the observations that came with no agent
        self._has_warned = False

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def note_state(self, state: np.ndarray, is_excused: bool) -> None:
        """Takes the state that `predict` returns. A call `is_excused` if it was given one, or began an episode.

        A loop over envs or agents starts with several calls that have no state, but it keeps what they return.
        """
        if is_excused:
            self._unreturned = []
            return
        dropped = any(each() is None for each in self._unreturned)
        self._unreturned.append(weakref.ref(state))
        if len(self._unreturned) > (_MOST_QUERIES if dropped else _MOST_FIRST_STEPS):
            raise UsageError(
                "this policy has memory, but predict is not given its `state`, so it takes every step for an episode's "
                "first. Write `action, state = policy.predict(obs, state)`, with state = None at each reset, or pass "
                "episode_start=True where a first step is meant."
            )

    def note_no_agent(self, agents: Sequence[str], head: Head, outputs: Tensor, mask: Tensor | None) -> None:
        """Refuses to act for nobody in particular if the agents would act very differently.

        `outputs` [outputs, N * agents] and `mask` [N * agents, logits] hold each observation once for each agent.
        """
        chosen = head.mode(outputs, mask)
        if head.actions.sizes and not isinstance(head, CustomHead):
            chosen["discrete"] = head.probabilities(outputs, mask, torch.zeros((), device=outputs.device))
        if head.actions.continuous:
            chosen["continuous"] = chosen["continuous"].clamp(-1, 1)
        by_agent = torch.cat([each.float() for each in chosen.values()], 1).unflatten(0, (-1, len(agents)))
        advice = f"Say which one moves, as in predict(obs, agent={agents[0]!r})."
        differences = (by_agent.amax(1) - by_agent.amin(1)).amax(1)
        self._differences += differences.sum().item(), len(differences)
        if self._differences[0] > _MOST_DIFFERENCE * self._differences[1]:
            raise UsageError(f"this policy plays {listed(agents)}, who act differently. {advice}")
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"this policy tells {listed(agents)} apart, and now acts as their average. {advice}")
