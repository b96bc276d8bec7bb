"""Runs users' own encoders, networks and distributions, alike in the actors and in the learner."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from actorlearner.config import imports, keywords
from actorlearner.data.spaces import Spaces
from actorlearner.errors import UsageError
from actorlearner.policy.heads import HEADS, Head
from actorlearner.policy.inputs.base import InputSpec


class CustomModule(nn.Module):
    """Calls a user's module with one tensor where it has one leaf, or else with a dict of them.

    The module is shown floats, with images as contiguous [N, C, H, W].
    """

    def __init__(
        self, reference: object, option: str, specs: list[InputSpec], alone: bool, *args: int, **kwargs: object
    ) -> None:
        super().__init__()
        self._specs = specs
        self._alone = alone
        boxes = {spec.leaf.key: spaces.Box(-np.inf, np.inf, _shown(spec), np.float32) for spec in specs}
        space = boxes[specs[0].leaf.key] if alone else spaces.Dict(dict(boxes))
        self.module = build(reference, option, space, *args, **kwargs)

    def forward(self, inputs: Mapping[str, Tensor]) -> object:
        shown = {
            leaf.key: inputs[leaf.key].permute(0, 3, 1, 2).contiguous() if leaf.axes else inputs[leaf.key]
            for leaf in (spec.leaf for spec in self._specs)
        }
        return self.module(shown[self._specs[0].leaf.key] if self._alone else shown)

    @torch.no_grad()
    def try_out(self) -> object:
        """Returns its result for a batch of two. This also gives lazy layers their shapes."""
        result = self.eval()({spec.leaf.key: torch.zeros(2, *spec.shape) for spec in self._specs})
        self.train()
        return result


def build(reference: object, option: str, *args: object, **kwargs: object) -> nn.Module:
    kwargs = keywords.usable(kwargs, "policy_kwargs")
    found = imports.load(reference, option)
    name = imports.name_of(reference)
    if isinstance(found, nn.Module):
        return deepcopy(found)
    try:
        imports.signature(found).bind(*args, **kwargs)
    except TypeError as error:
        names = ("action_space" if option == "distribution" else "observation_space", "num_outputs")
        given = ", ".join([*names[: len(args)], *(f"{key}=..." for key in kwargs)])
        raise UsageError(f"cannot call the {option} {name}({given}): {error}.") from None
    module = found(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise UsageError(f"the {option} {name} gave a {type(module).__name__}, not a torch.nn.Module.")
    return module


def _shown(spec: InputSpec) -> tuple[int, ...]:
    return (spec.shape[2], *spec.shape[:2]) if spec.leaf.axes else spec.shape


def head_for(reference: object, known: Spaces, log_std: float) -> Head:
    """Builds the head that --distribution names."""
    if not imports.is_plain_name(reference):
        return CustomHead(reference, known)
    if reference not in HEADS:
        raise UsageError(f"unknown distribution {reference!r}: use {', '.join(HEADS)} or an import path.")
    return HEADS[reference](known.actions, log_std)


class CustomHead(Head):
    """Holds a module that turns outputs [N, num_outputs] into a `torch.distributions.Distribution`."""

    def __init__(self, reference: object, known: Spaces) -> None:
        super().__init__(actions := known.actions, None)
        name = f"the distribution {imports.name_of(reference)}"
        if actions.sizes and actions.continuous:
            raise UsageError(f"--distribution needs actions that are all discrete or all continuous: {actions.space}.")
        self._kind = "discrete" if actions.sizes else "continuous"
        self._space: Any = spaces.Box(-1, 1, (actions.continuous,), np.float32)
        if actions.sizes:
            self._space = (
                spaces.MultiDiscrete(actions.sizes) if actions.sizes[1:] else spaces.Discrete(actions.sizes[0])
            )
        self.module: Any = build(reference, "distribution", self._space)
        self._takes_mask = "mask" in imports.parameters(self.module.forward)
        if known.mask and not self._takes_mask:
            raise UsageError(f"the env has action masks, so {name} needs forward(outputs, mask=None).")
        if not isinstance(outputs := getattr(self.module, "num_outputs", None), int | np.integer):
            raise UsageError(f"{name} must set num_outputs, the number of outputs that it needs from the network.")
        self.outputs = int(outputs)
        try:
            shape = self.distribution(zeros := torch.zeros(self.outputs, 2)).sample().shape
            self.mode(zeros, None)
        except NotImplementedError:
            raise UsageError(f"{name} has no mode for deterministic actions. Give it a method mode(outputs).") from None
        if shape != (2, *self._space.shape):
            raise UsageError(f"{name} must sample {(2, *self._space.shape)} for two observations, not {tuple(shape)}.")

    def distribution(self, outputs: Tensor, mask: Tensor | None = None) -> torch.distributions.Distribution:
        return self.module(outputs.T, **self._mask_argument(mask))

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        distribution = self.distribution(outputs, mask)
        log_prob = distribution.log_prob(actions[self._kind].reshape(-1, *self._space.shape))
        try:
            entropy = distribution.entropy()
        except NotImplementedError:  # one sample estimates it
            entropy = -(distribution.log_prob(distribution.rsample()) if distribution.has_rsample else log_prob)
        return _rows(log_prob).sum(1), _rows(entropy).sum(1)

    def probabilities(self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        if not isinstance(distribution := self.distribution(outputs, mask), torch.distributions.Categorical):
            raise UsageError("action_probabilities needs a --distribution that gives a Categorical. Use log_prob.")
        return _rows(distribution.probs)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        if hasattr(self.module, "mode"):
            return self._named(self.module.mode(outputs.T, **self._mask_argument(mask)))
        return self._named(self.distribution(outputs, mask).mode)

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        return self.explore(self._named(self.distribution(outputs, mask).sample()), mask, epsilon, generator)

    def _named(self, actions: Tensor) -> dict[str, Tensor]:
        return {self._kind: _rows(actions).long() if self.actions.sizes else _rows(actions).nan_to_num()}

    def _mask_argument(self, mask: Tensor | None) -> dict[str, Tensor]:
        return {"mask": mask} if mask is not None and self._takes_mask else {}


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1)


def keep_as_in_actors(policy: nn.Module) -> None:
    """Keeps dropout off in the user's modules, and has batch norm use its running statistics.

    Those move after each update, as the normalisers' do. Otherwise the learner's log-probabilities would differ from
    the actor's even with the same weights.
    """
    for layer in _own_modules(policy).eval().modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for one in eval mode
            layer.train().dropout = 0.0


def layers_with_statistics(policy: nn.Module) -> list[nn.Module]:
    """Finds the user's layers that hold buffers of their own, which may move in training mode."""
    parts = _own_modules(policy).modules()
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


def _own_modules(policy: nn.Module) -> nn.ModuleList:
    parts = *policy.get_submodule("network").modules(), policy.head
    return nn.ModuleList(part.module for part in parts if isinstance(part, CustomModule | CustomHead))
