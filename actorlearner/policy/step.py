"""Takes a policy's step, for actors, evaluation, `predict` and exports alike.

A step has two halves, since a rollout stores the observation between them, and new weights may arrive there.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.rollout import Array, join
from actorlearner.data.spaces.observations import MASK
from actorlearner.policy import feedback
from actorlearner.policy.heads import bounded
from actorlearner.policy.outputs import Output
from actorlearner.policy.runner import Arrays, Carry, Choice, Runner
from actorlearner.processes import hardware

if TYPE_CHECKING:
    from actorlearner.policy.policy import Policy


def step(
    policy: "Policy", raw: Mapping[str, Array], carry: Carry, first: Array | None, deterministic: bool
) -> tuple[dict[str, Tensor], Carry]:
    """Returns flat actions for raw observations, and the next carry. `first` [N] marks where episodes start."""
    output, mask, carry = run(policy, raw, carry, first)
    outputs = bounded(output.outputs)
    actions = policy.head.mode(outputs, mask) if deterministic else policy.head.sample(outputs, mask, policy.epsilon)
    return actions, carry._replace(last=feedback.remembered(actions, carry.last))


def run(
    policy: "Policy", raw: Mapping[str, Array], carry: Carry, first: Array | None
) -> tuple[Output, Tensor | None, Carry]:
    """Takes a step as far as the network's output. Returns that, the action mask and the next carry."""
    prepared, carry = observe(policy, raw, carry, first)
    obs = on_device(prepared, policy.device)
    if carry.last:
        obs = feedback.shown(obs, carry.last, None if first is None else hardware.tensor(first, policy.device))
    output = policy(obs, carry.core)
    return output, obs.get(MASK), carry._replace(core=output.state)


def blank(policy: "Policy", count: int) -> Carry:
    """Returns the carry of so many envs before their first step."""
    core = torch.zeros(count, policy.state_size, device=policy.device)
    actions = [leaf for leaf in policy.feedback_leaves if leaf.key != feedback.REWARD]
    last = {leaf.key: core.new_zeros(count, *leaf.shape) for leaf in actions}
    return Carry(core, policy.frontend.blank_stacks(count), last)


def observe(policy: "Policy", raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
    """Returns observations as a rollout stores them, and the carry that meets them."""
    core = carry.core
    # Only an array is asked whether any episode starts, since a tensor's device would have to be waited for.
    if policy.state_size and first is not None and (not isinstance(first, np.ndarray) or first.any()):
        core = core.masked_fill(hardware.tensor(first, core.device)[:, None], 0)
    prepared, stacks = policy.prepare(raw, carry.stacks, first)
    return prepared, Carry(core, stacks, carry.last)


def observe_in_order(policy: "Policy", raw: Arrays, actions: Arrays, first: np.ndarray) -> Arrays:
    """Returns what `observe` does for the consecutive steps of one env, whose flat `actions` are known."""
    last = {key: np.roll(array, 1, 0) for key, array in feedback.remembered(actions, policy.input_of).items()}
    raw = feedback.shown(raw, last, first)
    stacks = policy.frontend.blank_stacks(1)
    parts = []
    for rows in (slice(t, t + 1) for t in range(len(first))) if stacks else [slice(None)]:
        part, stacks = policy.prepare({key: array[rows] for key, array in raw.items()}, stacks, first[rows])
        parts.append(part)
    return join(parts)


def on_device(arrays: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    return {key: hardware.tensor(array, device) for key, array in arrays.items()}


class TorchRunner(Runner):
    """Runs a policy in plain torch on its device, and never waits for that.

    `positions` says where each slot lies among the learner's, from 0 to 1.
    """

    def __init__(self, policy: "Policy", positions: np.ndarray, seed: int, deterministic: bool = False) -> None:
        self.policy = policy
        self._positions = hardware.tensor(positions.astype(np.float32), policy.device)
        self._deterministic = deterministic
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._epsilons: Tensor | None = None

    def blank(self, count: int) -> Carry:
        return blank(self.policy, count)

    def refresh(self) -> None:
        self._epsilons = None

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def observe(self, raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
        if first is not None:
            return observe(self.policy, raw, carry, first)
        with hardware.without_autotuning():  # final observations vary in number, and may meet a frozen encoder
            return observe(self.policy, raw, carry, first)

    @torch.no_grad()
    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        head, tensors = self.policy.head, on_device(obs, self.policy.device)
        output = self.policy(tensors, core)
        outputs, mask = bounded(output.outputs), tensors.get(MASK)
        if self._deterministic:
            return Choice(head.mode(outputs, mask), outputs.new_zeros(outputs.shape[1]), output.state)
        actions = head.sample(outputs, mask, self.epsilons(slots), self._generator)
        return Choice(actions, bounded(head.score(outputs, actions, mask)[0]), output.state)

    def epsilons(self, slots: np.ndarray | None) -> Tensor:
        """Returns the chance of a random action in each of these slots."""
        if self._epsilons is None:
            first, last = self.policy.epsilon_range
            self._epsilons = torch.where(first > 0, first * (last / first) ** self._positions, self.policy.epsilon)
        return self._epsilons if slots is None else self._epsilons[hardware.tensor(slots, self._epsilons.device)]
