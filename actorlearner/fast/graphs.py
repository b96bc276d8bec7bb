"""Captures a network's forward and backward passes as CUDA graphs, each of which is one launch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from actorlearner import hardware
from actorlearner.errors import RunFailed
from actorlearner.policy.network import NetworkOutput


class _Call(nn.Module):
    """Wraps the network, since a graph takes only tensors, and replaces the `forward` of its module."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.network(inputs, state, resets)[:3]


class Graphed:
    """Replays the shapes of the first call that needs gradients, and runs all others plainly.

    A replay overwrites the outputs of the one before.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._shapes: list[torch.Size] | None = None
        self._graph: Any = None

    def __call__(self, inputs: Mapping[str, Any], state: Tensor, resets: Tensor | None) -> NetworkOutput:
        if torch.is_grad_enabled():
            rest = [state] if resets is None else [state, resets]
            shapes = [each.shape for each in (*inputs.values(), *rest)]
            if self._shapes is None:
                self._graph, self._shapes = self._capture(inputs, rest), shapes
            if shapes == self._shapes:
                outputs, values, state = self._graph(dict(inputs), *rest)
                return outputs, values, state, None
        return self._network(inputs, state, resets)

    def _capture(self, inputs: Mapping[str, Tensor], rest: list[Tensor]) -> Any:
        # The graph keeps these, and writes each later call's values into them.
        samples: Any = ({key: each.clone() for key, each in inputs.items()}, *(each.clone() for each in rest))
        try:
            with hardware.CAPTURE_LOCK:
                return torch.cuda.make_graphed_callables(_Call(self._network), samples, allow_unused_input=True)
        except RuntimeError as error:
            raise RunFailed(f"the network cannot be captured: {error}\nDrop --cuda-graphs.") from None
