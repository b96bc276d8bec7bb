"""Chooses actions for tensor envs. Both classes are an `Acting` whose arrays are tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware
from actorlearner.acting import Acting
from actorlearner.policy.heads import bounded
from actorlearner.policy.policy import Policy
from actorlearner.policy.transforms import Stack
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK
from actorlearner.tensor.batch import Tensors


class TensorActing:
    """Runs the policy in plain torch on any device, and never waits for it."""

    def __init__(self, policy: Policy, positions: np.ndarray, seed: int) -> None:
        self._policy = policy
        self._positions = hardware.tensor(positions.astype(np.float32), policy.device)
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._state = torch.zeros(len(positions), policy.state_size, device=policy.device)
        self._stacks: list[Tensor] = []

    def begin(self) -> None:
        first, last = self._policy.epsilon_range
        self._epsilon = torch.where(first > 0, first * (last / first) ** self._positions, self._policy.epsilon)
        self._outputs: list[Tensor] = []

    def prepare(self, raw: Mapping[str, Tensor], first: Tensor) -> Tensors:
        if self._policy.state_size:
            self._state = self._state.masked_fill(first[:, None], 0)
        prepared, self._stacks = self._prepared(raw, first)
        return prepared

    def prepare_final(self, raw: Mapping[str, Tensor]) -> Tensors:
        """Returns every slot's final observation as a rollout stores it, and changes no state."""
        return self._prepared(raw, self._positions < 0)[0]

    @torch.no_grad()
    def submit(self, observations: Mapping[str, Tensor]) -> None:
        outputs, _, self._state = self._policy(observations, self._state)
        self._outputs.append(outputs := bounded(outputs))
        self._actions = self._policy.head.sample(outputs, observations.get(MASK), self._epsilon, self._generator)

    def result(self) -> Tensors:
        return self._actions

    def state(self) -> Tensor:
        return self._state  # it is replaced, and never changed

    @torch.no_grad()
    def finish(self, rollout: Rollout) -> None:
        actions = {name: each.flatten(0, 1) for name, each in rollout.actions.items()}
        mask = rollout.obs[MASK][:-1].flatten(0, 1) if MASK in rollout.obs else None
        log_prob = self._policy.head.score(torch.cat(self._outputs, 1), actions, mask)[0]
        rollout.log_prob[:] = bounded(log_prob).view_as(rollout.log_prob)

    @torch.no_grad()
    def _prepared(self, raw: Mapping[str, Tensor], first: Tensor) -> tuple[Tensors, list[Tensor]]:
        stacks: list[Tensor] = []

        def push(step: Stack, new: Tensor) -> Tensor:
            stacks.append(step.push(new, self._stacks[len(stacks)] if self._stacks else None, first))
            return stacks[-1]

        return self._policy.frontend.prepare_tensors(raw, push), stacks


class SharedMemoryActing:
    """Lends a CPU's tensors to an `Acting` of NumPy arrays, such as the native one, without copying them."""

    def __init__(self, acting: Acting) -> None:
        self._acting = acting

    def begin(self) -> None:
        self._acting.begin()

    def prepare(self, raw: Mapping[str, Tensor], first: Tensor) -> Tensors:
        return _tensors(self._acting.prepare(_arrays(raw), first.numpy()))

    def prepare_final(self, raw: Mapping[str, Tensor]) -> Tensors:
        return _tensors(self._acting.prepare_final(_arrays(raw), np.arange(len(next(iter(raw.values()))))))

    def submit(self, observations: Mapping[str, Tensor]) -> None:
        self._acting.submit(_arrays(observations))

    def result(self) -> Tensors:
        return _tensors(self._acting.result())

    def state(self) -> Tensor:
        return torch.from_numpy(self._acting.state())

    def finish(self, rollout: Rollout) -> None:
        self._acting.finish(rollout.map(Tensor.numpy))


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {key: tensor.detach().numpy() for key, tensor in tensors.items()}


def _tensors(arrays: Mapping[str, np.ndarray]) -> Tensors:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}
