"""Acts for a fixed set of slots, and owns their recurrent state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from actorlearner.policy.arrays import Chain
from actorlearner.policy.network import Network
from actorlearner.policy.policy import Policy
from actorlearner.policy.sampling import Sampler, bounded
from actorlearner.spaces.observations import MASK


class Acting:
    """Runs the policy in torch, on its device."""

    def __init__(self, policy: Policy, slots: int, rng: np.random.Generator, epsilon: np.ndarray | None = None) -> None:
        """`epsilon` replaces the policy's own way of exploring: zeros give its best actions."""
        self.policy, self._sampler, self._fixed_epsilon = policy, Sampler(policy.spaces.actions, rng), epsilon
        self._state = torch.zeros(slots, policy.state_size, device=policy.device)
        self.refresh()

    def refresh(self) -> None:
        """To be called before each rollout, since the weights may have changed."""
        self._epsilon, self._log_std = self._fixed_epsilon, self.policy.head.log_std_array()
        if self._epsilon is None and self.policy.blueprint.greedy:
            self._epsilon = self.policy.epsilon.cpu().numpy().copy()
        self._memory, self._seen = dict[Any, Any](), list[np.ndarray]()

    def act(self, obs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = bounded(self._outputs(obs))
        if self._epsilon is None:
            self._seen.append(outputs)
        return self._sampler.draw(outputs, obs.get(MASK), self._log_std, self._epsilon)

    def log_probs(self, actions: Mapping[str, np.ndarray], masks: np.ndarray | None) -> np.ndarray | float:
        """[T, B], of the actions since `refresh`: all at once, which is cheaper. Greedy ones have none, and get 0."""
        if not self._seen:
            return 0.0
        steps, rows = len(self._seen), len(self._seen) * len(self._state)
        flat = {name: array.reshape(rows, -1) for name, array in actions.items()}
        mask = None if masks is None else masks[:steps].reshape(rows, -1)
        return self._sampler.log_prob(np.concatenate(self._seen, 1), mask, self._log_std, flat).reshape(steps, -1)

    def state(self) -> np.ndarray:
        return self._state.cpu().numpy().copy()

    def clear(self, slots: np.ndarray) -> None:
        self._state = self._state.masked_fill(torch.from_numpy(slots).to(self._state.device)[:, None], 0)

    @torch.no_grad()
    def _outputs(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        tensors = {key: torch.from_numpy(x).to(self._state.device) for key, x in obs.items()}
        outputs, _, self._state = self.policy(tensors, self._state, memory=self._memory)
        return outputs.cpu().numpy()


class NumpyActing(Acting):
    """The same for a plain MLP on the CPU, several times faster. It always runs in fp32."""

    def refresh(self) -> None:
        super().refresh()
        network: Any = self.policy.network
        self._chain = Chain(network.chain(0, slice(-1)), network.plain, len(self._state))
        rows, self._writers = self._chain.inputs, []
        for key, encode in self.policy.input_of.items():
            own, rows = rows[: (size := int(np.prod(encode.shape)))], rows[size:]
            self._writers.append((key, encode.writer(own)))

    def _outputs(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        for key, write in self._writers:
            write(obs[key].reshape(len(obs[key]), -1).T)
        return self._chain.forward()


def acting_for(policy: Policy, slots: int, rng: np.random.Generator, epsilon: np.ndarray | None = None) -> Acting:
    """The fastest way to act that suits the policy."""
    fast = isinstance(policy.network, Network) and policy.network.plain and policy.device.type == "cpu"
    return (NumpyActing if fast else Acting)(policy, slots, rng, epsilon)
