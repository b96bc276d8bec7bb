"""Runs frozen visual encoders: an earlier run's, or the user's own. Both turn [N, H, W, C] into [N, features]."""

from dataclasses import replace
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from actorlearner.config import loading
from actorlearner.config.schema import PolicyConfig, section
from actorlearner.errors import UsageError
from actorlearner.policy import custom
from actorlearner.policy.inputs.image import Image
from actorlearner.policy.network import Branch


class Origin(TypedDict):
    """Describes the image encoder of an earlier run."""

    options: dict[str, object]  # of that run's policy
    encoder: str
    shape: list[int]  # of its images
    alone: bool  # whether a user's encoder took the image as one tensor, and not in a dict
    input: dict[str, Any]  # that run's decisions about the image, which replace this run's


class PretrainedEncoder(nn.Module):
    """Runs the user's module, which sees [N, C, H, W], with bytes scaled to 0..1."""

    def __init__(self, reference: object, image: Image) -> None:
        super().__init__()
        self.module = custom.build(reference, "frozen_encoder")
        self._peak = image.peak

    def forward(self, images: Tensor) -> Tensor:
        planes = images.permute(0, 3, 1, 2).float().contiguous()
        features = self.module(planes / self._peak if images.dtype == torch.uint8 else planes)
        if not isinstance(features, Tensor):
            raise UsageError(f"the frozen encoder must return a tensor, not a {type(features).__name__}.")
        return features.flatten(1).float()


class EarlierRunEncoder(nn.Module):
    """Runs an earlier run's normaliser and encoder."""

    def __init__(self, origin: Origin, image: Image) -> None:
        super().__init__()
        leaf = image.leaf
        if list(leaf.shape) != origin["shape"]:
            raise UsageError(
                f"the frozen encoder was trained on images of shape {tuple(origin['shape'])}, but {leaf.name} has "
                f"{leaf.shape}. Match it with --transforms."
            )
        config = section(PolicyConfig, loading.restore(origin["options"]))
        image = replace(image, **origin["input"])
        self.input = image.normaliser()
        self.branch = Branch(origin["encoder"], [image], config, origin["alone"])

    def forward(self, images: Tensor) -> Tensor:
        return self.branch({self.branch.keys[0]: self.input(images)})
