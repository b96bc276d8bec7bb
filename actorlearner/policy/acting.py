"""Acts with a local policy, in plain torch."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware
from actorlearner.acting import Arrays
from actorlearner.policy.frontend import History
from actorlearner.policy.heads import bounded
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Array, Rollout
from actorlearner.spaces.conversion import as_array
from actorlearner.spaces.observations import MASK


class TorchActing:
    """Runs the policy on its device. `positions` says where each slot lies among the learner's, from 0 to 1."""

    def __init__(self, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool = False) -> None:
        self.policy = policy
        self._positions = positions
        self._deterministic = deterministic
        self._generator = torch.Generator(policy.device).manual_seed(seed)
        self._state = torch.zeros(len(positions), policy.state_size, device=policy.device)
        self._history: History = ()

    def begin(self) -> None:
        self._epsilon = hardware.tensor(self.policy.epsilons(self._positions), self.policy.device)
        self._log_probs: list[Tensor] = []

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray, slots: np.ndarray | None = None) -> Arrays:
        if slots is not None:
            return self._prepare_some(raw, first, slots)
        if self.policy.state_size:
            self._state = self._state.masked_fill(hardware.tensor(first, self._state.device)[:, None], 0)
        prepared, self._history = self.policy.frontend.prepare(raw, self._history, first)
        return prepared

    def _prepare_some(self, raw: Mapping[str, np.ndarray], first: np.ndarray, slots: np.ndarray) -> Arrays:
        if self.policy.state_size:
            self._state[slots[first]] = 0
        prepared, stacks = self.policy.frontend.prepare(raw, tuple(array[slots] for array in self._history), first)
        if not self._history:
            self._history = tuple(np.zeros((len(self._positions), *each.shape[1:]), each.dtype) for each in stacks)
        for array, stack in zip(self._history, stacks, strict=True):
            array[slots] = stack
        return prepared

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        history = tuple(array[slots] for array in self._history)
        with hardware.without_autotuning():  # of a frozen encoder
            return self.policy.frontend.prepare(raw, history, np.zeros(len(slots), bool))[0]

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    @torch.no_grad()
    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        head, obs = self.policy.head, self._tensors(observations)
        outputs, mask = bounded(self._forward(obs, slots)), obs.get(MASK)
        if self._deterministic:
            actions = head.mode(outputs, mask)
        else:
            actions = head.sample(
                outputs, mask, self._epsilon if slots is None else self._epsilon[slots], self._generator
            )
            self._log_probs.append(head.score(outputs, actions, mask)[0])
        self._actions: dict[str, Array] = actions

    def result(self) -> Arrays:
        """Returns the actions, which is the one wait for the device in a step."""
        return {name: as_array(each) for name, each in self._actions.items()}

    def log_probs(self) -> np.ndarray:
        return bounded(self._log_probs[-1]).cpu().numpy()

    def state(self) -> np.ndarray:
        return self._state.cpu().numpy().copy()

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = bounded(torch.stack(self._log_probs)).cpu().numpy() if self._log_probs else 0

    def _forward(self, obs: Mapping[str, Tensor], slots: np.ndarray | None) -> Tensor:
        """Returns the network's outputs, and moves the recurrent state on."""
        if slots is None:
            outputs, _, self._state = self.policy(obs, self._state)
        else:
            outputs, _, self._state[slots] = self.policy(obs, self._state[slots])
        return outputs

    def _tensors(self, observations: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return {key: hardware.tensor(array, self._state.device) for key, array in observations.items()}
