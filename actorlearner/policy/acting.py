"""Acts for a fixed set of slots, and owns their recurrent state."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from actorlearner.policy.network import Network
from actorlearner.policy.policy import Policy
from actorlearner.policy.sampling import Sampler
from actorlearner.spaces.observations import MASK

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
}


class Acting:
    """Runs the policy in torch, on its device."""

    def __init__(self, policy: Policy, slots: int, rng: np.random.Generator, epsilon: np.ndarray | None = None) -> None:
        """`epsilon` replaces the policy's own way of exploring: zeros give its best actions."""
        self.policy, self._sampler, self._fixed_epsilon = policy, Sampler(policy.spaces.actions, rng), epsilon
        self._state = torch.zeros(slots, policy.state_size, device=policy.device)
        self.refresh()

    def refresh(self) -> None:
        """To be called when the weights have changed."""
        self._epsilon = self._fixed_epsilon
        if self._epsilon is None and self.policy.blueprint.greedy:
            self._epsilon = self.policy.epsilon.cpu().numpy().copy()

    def act(self, obs: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Actions and their log-probabilities."""
        return self.policy.choose(self._sampler, self._outputs(obs), obs.get(MASK), self._epsilon)

    def state(self) -> np.ndarray:
        return self._state.cpu().numpy().copy()

    def clear(self, slots: np.ndarray) -> None:
        if self.policy.state_size:
            self._state = self._state.masked_fill(torch.from_numpy(slots).to(self._state.device)[:, None], 0)

    @torch.no_grad()
    def _outputs(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        device = self._state.device
        outputs, _, self._state = self.policy(
            {key: torch.from_numpy(x).to(device) for key, x in obs.items()}, self._state
        )
        return outputs.cpu().numpy()


class NumpyActing(Acting):
    """The same for a plain MLP on the CPU, several times faster. It always runs in fp32."""

    def refresh(self) -> None:
        super().refresh()
        network = self.policy.network
        modules = [*network.get_submodule("towers.0").modules(), network.output]
        *self._layers, (weight, bias) = [
            (layer.weight.detach().numpy(), layer.bias.detach().numpy()[:, None])
            for layer in modules
            if isinstance(layer, nn.Linear)
        ]
        self._output = weight[:-1], bias[:-1]
        self._inputs = [(key, each.columns) for key, each in self.policy.input_of.items()]
        self._activation = _ACTIVATIONS[self.policy.blueprint.config.activation]

    def _outputs(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        parts = [columns(obs[key]) for key, columns in self._inputs]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with np.errstate(all="ignore"):  # the sampler deals with a policy that has diverged
            for weight, bias in self._layers:
                x = weight @ x
                x += bias
                self._activation(x)
            return self._output[0] @ x + self._output[1]


def acting_for(policy: Policy, slots: int, rng: np.random.Generator, epsilon: np.ndarray | None = None) -> Acting:
    """The fastest way to act that suits the policy."""
    network, config = policy.network, policy.blueprint.config
    plain = isinstance(network, Network) and [
        b.kind for b in network.get_submodule("towers.0.branches").children()
    ] == ["mlp"]
    fast = plain and not policy.state_size and policy.device.type == "cpu" and config.activation in _ACTIVATIONS
    return (NumpyActing if fast else Acting)(policy, slots, rng, epsilon)
