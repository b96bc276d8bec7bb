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
from actorlearner.rollout import Rollout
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

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray) -> Arrays:
        if self.policy.state_size:
            self._state = self._state.masked_fill(torch.from_numpy(first).to(self._state.device)[:, None], 0)
        prepared, self._history = self.policy.frontend.prepare(raw, self._history, first)
        return prepared

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        history = tuple(array[slots] for array in self._history)
        with hardware.without_autotuning():  # of a frozen encoder
            return self.policy.frontend.prepare(raw, history, np.zeros(len(slots), bool))[0]

    @torch.no_grad()
    def submit(self, observations: Mapping[str, np.ndarray]) -> None:
        head, obs = self.policy.head, self._tensors(observations)
        outputs, _, self._state = self.policy(obs, self._state)
        outputs, mask = bounded(outputs), obs.get(MASK)
        if self._deterministic:
            actions = head.mode(outputs, mask)
        else:
            actions = head.sample(outputs, mask, self._epsilon, self._generator)
            self._log_probs.append(head.score(outputs, actions, mask)[0])
        self._actions = {name: tensor.cpu().numpy() for name, tensor in actions.items()}

    def result(self) -> Arrays:
        return self._actions

    def state(self) -> np.ndarray:
        return self._state.cpu().numpy().copy()

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = bounded(torch.stack(self._log_probs)).cpu().numpy() if self._log_probs else 0

    def _tensors(self, observations: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return {key: hardware.tensor(array, self._state.device) for key, array in observations.items()}
