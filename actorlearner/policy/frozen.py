"""Runs frozen visual encoders: an earlier run's, or the user's own. Both turn [N, H, W, C] into [N, features]."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from actorlearner.config import loading
from actorlearner.config.schema import PolicyConfig, section
from actorlearner.errors import UsageError
from actorlearner.policy import custom
from actorlearner.policy.inputs import input_for
from actorlearner.policy.network import Branch
from actorlearner.spaces.observations import Leaf


class PretrainedEncoder(nn.Module):
    """Runs the user's module, which sees [N, C, H, W], with bytes scaled to 0..1."""

    def __init__(self, reference: Any, leaf: Leaf) -> None:
        super().__init__()
        self.module = custom.build(reference, "frozen_encoder")
        self._peak = replace(leaf, raw=False).peak if leaf.rules > 1 else 255

    def forward(self, images: Tensor) -> Tensor:
        planes = images.permute(0, 3, 1, 2).float().contiguous()
        features = self.module(planes / self._peak if images.dtype == torch.uint8 else planes)
        if not isinstance(features, Tensor):
            raise UsageError(f"the frozen encoder must return a tensor, not a {type(features).__name__}.")
        return features.flatten(1).float()


class EarlierRunEncoder(nn.Module):
    """Runs an earlier run's normaliser and encoder. `origin` holds that run's options, encoder and image shape."""

    def __init__(self, origin: Mapping[str, Any], leaf: Leaf) -> None:
        super().__init__()
        if list(leaf.shape) != origin["shape"]:
            raise UsageError(
                f"the frozen encoder was trained on images of shape {tuple(origin['shape'])}, but {leaf.name} has "
                f"{leaf.shape}. Match it with --transforms."
            )
        config = section(PolicyConfig, loading.restore(origin["options"]))
        leaf = replace(leaf, rules=config.input_rules)
        self.input = input_for(leaf, config.normalise_observations)
        self.branch = Branch(origin["encoder"], [leaf], config, origin["alone"])

    def forward(self, images: Tensor) -> Tensor:
        return self.branch({self.branch.keys[0]: self.input(images)})
