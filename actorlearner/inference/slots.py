"""Runs a policy for any choice of a learner's slots, and keeps the recurrent state and frame stacks of each."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware
from actorlearner.acting import Arrays
from actorlearner.config.schema import Config
from actorlearner.inference.local import positions
from actorlearner.policy.heads import bounded
from actorlearner.policy.outputs import Output
from actorlearner.policy.policy import Policy
from actorlearner.spaces.observations import MASK, Leaf

# The fast path for screens is twice as fast if it may keep its last features, which take much memory.
_MOST_SIZES_KEPT = 4
_MOST_ROWS_KEPT = 64


class ServedSlots:
    """Holds one row of state for each slot of one policy.

    The methods that `inputs` names answer requests. Each takes the copy of the policy that is to be used, the slots
    [N], their observations, and which of them start an episode [N]. Each returns arrays of N rows.
    """

    def __init__(self, policy: Policy, config: Config, seed: int) -> None:
        spec = policy.rollout_spec(1, 1)
        self.width = spec.width * config.actor.envs_per_actor  # slots of each actor
        self._config = config
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._state = torch.zeros(0, policy.state_size, device=policy.device)
        self._features: dict[tuple[Policy, int], dict[Any, Any]] = {}
        raw = [*policy.spaces.leaves, *policy.spaces.mask_leaves, *policy.spaces.agent_leaves]
        self.inputs = {"prepare": raw, "prepare_final": raw, "act": [*spec.leaves], "state": []}
        blank = {leaf.key: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in raw}
        self._stacks = [stack[:0] for stack in policy.frontend.prepare(blank, (), np.ones(1, bool))[1]]
        # This is all that an actor knows of the policy.
        self.description = {
            "spaces": policy.blueprint.spaces.describe(),
            "scaling": spec.actions.scaling,
            "slots_per_env": spec.width,
            "leaves": [_described(leaf) for leaf in spec.leaves],
            "state_size": policy.state_size,
            "arrangement": None if policy.frontend.needs_torch else asdict(policy.frontend.arrange),
        }

    def prepare(self, policy: Policy, slots: np.ndarray, obs: Arrays, first: np.ndarray) -> Arrays:
        prepared, stacks = policy.frontend.prepare(obs, tuple(table[slots] for table in self._stacks), first)
        for table, stack in zip(self._stacks, stacks, strict=True):
            table[slots] = stack
        return prepared

    def prepare_final(self, policy: Policy, slots: np.ndarray, obs: Arrays, first: np.ndarray) -> Arrays:
        return policy.frontend.prepare(obs, tuple(table[slots] for table in self._stacks), first)[0]

    def act(self, policy: Policy, slots: np.ndarray, obs: Arrays, first: np.ndarray) -> Arrays:
        device, count = policy.device, len(slots)
        tensors = {key: hardware.tensor(array, device) for key, array in obs.items()}
        state = self._states(slots, first)
        if (size := _rows_to_run(count, device)) > count:
            repeated = torch.arange(size, device=device) % count
            tensors, state = {key: tensor[repeated] for key, tensor in tensors.items()}, state[repeated]
        outputs, _, state = self._forward(policy, tensors, state)
        if policy.state_size:
            self._state[hardware.tensor(slots, device)] = state[:count]
        outputs, mask = bounded(outputs[:, :count]), tensors[MASK][:count] if MASK in tensors else None
        epsilon = hardware.tensor(policy.epsilons(positions(slots, self._config)), device)
        actions = policy.head.sample(outputs, mask, epsilon, self._generator)
        answer = actions | {"log_prob": bounded(policy.head.score(outputs, actions, mask)[0])}
        return {name: tensor.cpu().numpy() for name, tensor in answer.items()}

    def state(self, policy: Policy, slots: np.ndarray, obs: Arrays, first: np.ndarray) -> Arrays:
        return {"state": self._states(slots, first).cpu().numpy()}

    def reserve(self, actors: int) -> None:
        """Makes room for the slots of the actors whose ids are below `actors`."""
        if (missing := actors * self.width - len(self._state)) > 0:
            more = max(missing, len(self._state) // 4)
            self._state = torch.cat([self._state, self._state.new_zeros(more, self._state.shape[1])])
            self._stacks = [np.pad(table, [(0, more)] + [(0, 0)] * (table.ndim - 1)) for table in self._stacks]

    def clear(self, actor_id: int) -> None:
        tables: list[Any] = [self._state, *self._stacks]
        for table in tables:
            table[actor_id * self.width : (actor_id + 1) * self.width] = 0

    def forget_features(self) -> None:
        """Drops what holds only for the weights so far."""
        self._features = {}

    def _forward(self, policy: Any, obs: dict[str, Tensor], state: Tensor) -> Output:
        """Lets screens borrow features from the last batch of as many rows, whichever envs those were of."""
        if len(self._features) < _MOST_SIZES_KEPT and len(state) <= _MOST_ROWS_KEPT:
            self._features.setdefault((policy, len(state)), {})
        policy.memory = self._features.get((policy, len(state)))
        return policy(obs, state)

    def _states(self, slots: np.ndarray, first: np.ndarray) -> Tensor:
        if not self._state.shape[1]:
            return self._state.new_zeros(len(slots), 0)
        index, cleared = (hardware.tensor(array, self._state.device) for array in (slots, first))
        return self._state[index].masked_fill(cleared[:, None], 0)


def _described(leaf: Leaf) -> list[Any]:
    return [leaf.key, leaf.shape, leaf.dtype.str, leaf.path, leaf.axes, leaf.sizes, leaf.starts, leaf.frames]


def _rows_to_run(count: int, device: torch.device) -> int:
    """Rounds up to a power of two on a GPU, where cuDNN times its kernels anew for each number of rows."""
    return count if device.type == "cpu" else 1 << (count - 1).bit_length()
