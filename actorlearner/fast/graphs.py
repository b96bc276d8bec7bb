"""Captures a network's forward and backward passes as CUDA graphs, each of which is one launch."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from actorlearner.errors import RunFailed
from actorlearner.policy.outputs import Output
from actorlearner.policy.policy import Cache, ForwardPass, Policy
from actorlearner.processes import hardware


class _Call(nn.Module):
    """Wraps the network, since a graph takes and gives only tensors, and replaces the `forward` of its module."""

    def __init__(self, network: nn.Module, device: str, precision: torch.dtype) -> None:
        super().__init__()
        self.network = network
        is_mixed = precision != torch.float32
        # A capture does not allow the cache of cast weights.
        self._autocast = partial(torch.autocast, device, precision if is_mixed else None, is_mixed, cache_enabled=False)

    def forward(self, inputs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None = None) -> tuple[Tensor, ...]:
        with self._autocast():
            return tuple(each for each in self.network(inputs, state, resets) if each is not None)


class Graphed(ForwardPass):
    """Replays the shapes of one network's first call that needs gradients, and runs all other calls plainly.

    A replay overwrites the outputs of the one before.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._shapes: list[torch.Size] = []
        self._graph: Callable[..., tuple[Tensor, ...]] | None = None

    def __call__(
        self,
        policy: Policy,
        network: nn.Module,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None,
        cache: Cache | None,
    ) -> Output:
        inputs = policy.normalised(obs)
        if network is self._network and torch.is_grad_enabled():
            rest = [state] if resets is None else [state, hardware.tensor(resets, policy.device)]
            shapes = [each.shape for each in (*inputs.values(), *rest)]
            if self._graph is None:
                self._graph = self._capture(policy, inputs, rest)
                self._shapes = shapes
            if shapes == self._shapes:
                outputs, values, state, *features = self._graph(inputs, *rest)
                return Output(outputs, values, state, features[0] if features else None)
        return Output(*network(inputs, state, resets))

    def _capture(self, policy: Policy, inputs: Mapping[str, Tensor], rest: list[Tensor]) -> Callable:
        # The graph keeps these, and writes each later call's values into them.
        samples: tuple = ({key: each.clone() for key, each in inputs.items()}, *(each.clone() for each in rest))
        device = policy.device.type
        call = _Call(self._network, device, policy.precision)
        try:
            # Only the forward pass is under autocast, or the layers in fp32 would get gradients of few digits.
            with hardware.CAPTURE_LOCK, torch.autocast(device, enabled=False):
                return torch.cuda.make_graphed_callables(call, samples, allow_unused_input=True)
        except RuntimeError as error:
            raise RunFailed(f"the network cannot be captured: {error}\nDrop --cuda-graphs.") from None
