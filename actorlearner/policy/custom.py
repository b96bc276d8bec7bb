"""Runs users' own modules, which are shown floats, with images as contiguous [N, C, H, W]."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from actorlearner import imports
from actorlearner.config import keywords
from actorlearner.errors import UsageError
from actorlearner.spaces.observations import Leaf


class CustomModule(nn.Module):
    """Calls a user's module with one tensor where it has one leaf, or else with a dict of them."""

    def __init__(self, reference: Any, option: str, leaves: list[Leaf], alone: bool, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._leaves = leaves
        self._alone = alone
        boxes = {leaf.key: spaces.Box(-np.inf, np.inf, _shown(leaf), np.float32) for leaf in leaves}
        self.module = build(
            reference, option, boxes[leaves[0].key] if alone else spaces.Dict(dict(boxes)), *args, **kwargs
        )

    def forward(self, inputs: Mapping[str, Tensor]) -> Any:
        shown = {
            leaf.key: inputs[leaf.key].permute(0, 3, 1, 2).contiguous() if leaf.axes else inputs[leaf.key]
            for leaf in self._leaves
        }
        return self.module(shown[self._leaves[0].key] if self._alone else shown)

    @torch.no_grad()
    def try_out(self) -> Any:
        """Returns its result for a batch of two. This also gives lazy layers their shapes."""
        zeros = {leaf.key: torch.zeros(2, *(leaf.shape if leaf.axes else _shown(leaf))) for leaf in self._leaves}
        result = self.eval()(zeros)
        self.train()
        return result


def build(reference: Any, option: str, *args: Any, **kwargs: Any) -> nn.Module:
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


def _shown(leaf: Leaf) -> tuple[int, ...]:
    if leaf.axes:
        return (leaf.shape[2], *leaf.shape[:2])
    return (sum(leaf.sizes),) if leaf.sizes else leaf.shape or (1,)
