"""Notices when a caller of `predict` leaves out the state or the agent, and the policy would play the worse for it."""

import logging
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.spaces import listed
from actorlearner.errors import UsageError
from actorlearner.policy.distribution import CustomHead
from actorlearner.policy.heads import Head

log = logging.getLogger(__name__)
_MOST_QUERIES = 10  # in a row, whose states are dropped, that may still be questions about first steps
_MOST_FIRST_STEPS = 1024  # in a row, whose states are all kept, that may still be those of as many envs or agents
# Agents have parts of their own if the chance of an action, or a continuous one from -1 to 1, differs by more than
# this on average. Those that only happen to differ stay below it, so that no rare observation ends a program.
_MOST_DIFFERENCE = 0.8


class Omissions:
    """Follows the calls to one policy, and refuses those that would play wrongly."""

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
