"""Moves a policy towards a teacher's actions, and leaves it enough noise to find better ones."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces.observations import MASK
from actorlearner.policy.custom import CustomHead
from actorlearner.policy.heads import EpsilonGreedy, Head, SquashedGaussian
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware

ROWS = 256  # of a gradient step
_SMOOTHING = 0.01  # the chance that is left to the choices which the teacher does not make
_DEVIATION = 0.2  # of continuous actions, whose range is -1 to 1
_TEMPERATURE = 0.05  # at which action values are read as logits, in units of the returns' deviation


def imitation_loss(head: Head, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
    """Returns each step's loss, [N]. The likelihood alone would leave no noise where the teacher has none."""
    if isinstance(head, CustomHead):
        return -head.score(outputs, actions, mask)[0]
    outputs = head.given(outputs, actions.get("discrete"), mask)
    loss = outputs.new_zeros(outputs.shape[1])
    if head.actions.sizes:
        logits = outputs / _TEMPERATURE if isinstance(head, EpsilonGreedy) else outputs
        log_probs = head.choices(logits, mask).log_softmax(1)
        legal = head.choices(torch.ones_like(outputs), mask, 0)
        chosen = log_probs.gather(1, head.own_indices(actions["discrete"]).T[:, None])[:, 0]
        spread = log_probs.masked_fill(legal == 0, 0).sum(1) / legal.sum(1)
        loss = loss - chosen.lerp(spread, _SMOOTHING).sum(0)
    if isinstance(head, SquashedGaussian):
        mean, log_std = head.gaussian(outputs)
        # Past a bound tanh has no gradient, so an action at one is met just inside.
        errors = mean.tanh() - actions["continuous"].T.clamp(-0.98, 0.98)
        return (errors.square() / (2 * _DEVIATION**2) + 0.1 * (log_std - math.log(_DEVIATION)).square()).sum(0)
    if head.log_std is not None:
        errors = outputs[head.actions.logits :] - actions["continuous"].T
        loss = loss + errors.square().sum(0) / (2 * _DEVIATION**2)
        loss = loss + (head.log_std - math.log(_DEVIATION)).square().sum()
    return loss


class Lesson:
    """Holds steps whose `actions` are a teacher's, as tensors. Those that are `taught` [T, B] are learned from.

    In one that `is_one_stream`, each column goes on from the one before, and its recurrent states follow the policy.
    """

    def __init__(self, steps: Rollout, taught: np.ndarray, is_one_stream: bool = False) -> None:
        self.steps = steps
        self._taught = hardware.tensor(np.array(taught), steps.valid.device)
        self._rows = torch.from_numpy(np.flatnonzero(taught))
        self._resets = steps.resets.cpu()
        self._is_one_stream = is_one_stream

    def __len__(self) -> int:
        return len(self._rows)

    def teach(self, policy: Policy, optimiser: Optimiser, generator: torch.Generator) -> Tensor:
        """Takes one gradient step on some of the steps, and returns its loss."""
        steps = self.steps
        length, width = steps.valid.shape
        count = max(4, ROWS // length) if policy.state_size else ROWS
        rows = self._rows[torch.randint(len(self), (count,), generator=generator)]
        state, resets = steps.state[:1], None
        if policy.state_size:  # whole columns
            columns = rows % width
            rows = (torch.arange(length)[:, None] * width + columns).flatten()
            resets, columns = self._resets[:, columns], hardware.tensor(columns, policy.device)
            state = steps.state[columns]
        rows = hardware.tensor(rows, policy.device)
        obs = {key: array.flatten(0, 1)[rows] for key, array in steps.obs.items()}
        output = policy(obs, state, resets)
        if policy.state_size and self._is_one_stream:
            steps.state[(columns + 1) % width] = output.state.detach() * (columns < width - 1)[:, None]
        actions = {kind: array.flatten(0, 1)[rows] for kind, array in steps.actions.items()}
        losses = imitation_loss(policy.head, output.outputs, actions, obs.get(MASK))
        taught = self._taught.flatten()[rows]
        loss = losses.masked_fill(~taught, 0).sum() / taught.sum()
        optimiser.step(loss / optimiser.group.size)
        return loss.detach()
