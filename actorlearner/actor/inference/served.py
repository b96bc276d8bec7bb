"""Runs one copy of a policy on the rows of any actors' requests."""

from dataclasses import asdict

import numpy as np
import torch

from actorlearner.actor.inference.client import CORE, FIRST, LOG_PROB, named_stacks, take_stacks
from actorlearner.actor.inference.local import PolicyGroup
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.policy.runner import Arrays, Carry
from actorlearner.processes import hardware
from actorlearner.transport.messages import Method, ServedPolicy


class ServedRunner:
    """Answers what a `CentralRunner` asks. `inputs` has the arrays that each method must be given."""

    def __init__(self, policies: PolicyGroup, name: str, seed: int) -> None:
        policy, self._places = policies.by_name[name], policies.places
        spaces, spec = policy.spaces, policy.rollout_spec(1, 1)
        self.runner = policies.runner(name, np.arange(self._places), seed)
        self.seats = spaces.seats
        self._device = policy.device
        core, stacks = self.runner.blank(0)
        blank = [as_array(each) for each in (core, *stacks)]
        raw = [*spaces.leaves, *spaces.mask_leaves, *spaces.agent_leaves]
        self.inputs: dict[Method, list[Leaf]] = {
            "observe": raw + _leaves({FIRST: np.zeros(0, bool), **named_stacks(tuple(blank[1:]))}),
            "choose": [*spec.leaves, *_leaves({CORE: blank[0]} if policy.state_size else {})],
        }
        # This is all that an actor knows of the policy.
        self.description: ServedPolicy = {
            "spaces": policy.blueprint.spaces.describe(),
            "actions": spec.actions.describe(),
            "leaves": [leaf.describe() for leaf in spec.leaves],
            "blank": blank,
            "arrangement": None if policy.frontend.needs_torch else asdict(policy.frontend.arrange),
        }

    def observe(self, slots: np.ndarray, arrays: Arrays) -> Arrays:
        first = arrays.pop(FIRST)
        stacks = tuple(hardware.tensor(each, self._device) for each in take_stacks(arrays))
        obs, carry = self.runner.observe(arrays, Carry(self.runner.blank(len(slots)).core, stacks), first)
        return obs | named_stacks(carry.stacks)

    def choose(self, slots: np.ndarray, arrays: Arrays) -> Arrays:
        if (size := _rows_to_run(len(slots), self._device)) > len(slots):
            repeated = np.arange(size) % len(slots)
            slots, arrays = slots[repeated], {key: array[repeated] for key, array in arrays.items()}
        core = arrays.pop(CORE) if CORE in arrays else np.zeros((len(slots), 0), np.float32)
        choice = self.runner.choose(arrays, hardware.tensor(core, self._device), slots % self._places)
        return choice.actions | {LOG_PROB: choice.log_prob} | ({CORE: choice.core} if core.size else {})


def _rows_to_run(count: int, device: torch.device) -> int:
    """Rounds up to a power of two on a GPU, where cuDNN times its kernels anew for each number of rows."""
    return count if device.type == "cpu" else 1 << (count - 1).bit_length()


def _leaves(blank: Arrays) -> list[Leaf]:
    return [Leaf(key, array.shape[1:], array.dtype, (key,)) for key, array in blank.items()]
