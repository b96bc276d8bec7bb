"""Makes layers that depend on the training mode work alike in actors and in the learner.

Dropout stays off, and batch norm always uses its running statistics. Those move after each update, as the normalisers'
do. Otherwise the learner's log-probabilities would differ from the actor's even with the same weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from actorlearner.policy.custom import CustomModule
from actorlearner.policy.distribution import CustomHead


def custom_modules(policy: nn.Module) -> list[nn.Module]:
    parts = *policy.get_submodule("network").modules(), policy.head
    return [part.module for part in parts if isinstance(part, CustomModule | CustomHead)]


def as_in_actors(module: nn.Module) -> None:
    for part in module.eval().modules():
        if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass for one in eval mode
            part.train().dropout = 0.0


def layers_with_statistics(policy: nn.Module) -> list[nn.Module]:
    """Finds the user's layers that hold buffers of their own, which may move in training mode."""
    parts = (part for module in custom_modules(policy) for part in module.modules())
    layers = [part for part in parts if any(each.is_floating_point() for each in part.buffers(recurse=False))]
    for layer in layers:
        if hasattr(layer, "num_batches_tracked"):  # statistics that never settle keep undoing what has been learned
            layer.momentum = None  # type: ignore[assignment]
    return layers


@contextmanager
def moving_statistics(layers: list[nn.Module], all_reduce: Callable) -> Iterator[None]:
    """Lets a forward pass move the layers' buffers, and then averages those over the ranks."""
    with torch.no_grad():
        for layer in layers:
            layer.training = True
        yield
        ranks = all_reduce(torch.ones(())).item()
        for layer in layers:
            layer.training = False
            for buffer in layer.buffers(recurse=False) if ranks > 1 else ():
                if buffer.is_floating_point():
                    buffer.copy_(all_reduce(buffer) / ranks)
