"""Runs users' own modules, which are shown floats, with images as contiguous [N, C, H, W]."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from actorlearner.config import imports, keywords
from actorlearner.errors import UsageError
from actorlearner.policy.inputs.base import InputSpec


class CustomModule(nn.Module):
    """Calls a user's module with one tensor where it has one leaf, or else with a dict of them."""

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
