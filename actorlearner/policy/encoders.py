"""Builds the built-in encoders. Each takes [N, ...], with images as [N, H, W, C], and gives [N, features]."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actorlearner.data.spaces.observations import SCREEN_SIDE
from actorlearner.errors import UsageError
from actorlearner.processes import hardware

Activation = Callable[[], nn.Module]


ACTIVATIONS: dict[str, Activation] = {
    "tanh": nn.Tanh,
    "relu": lambda: nn.ReLU(inplace=True),
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}


def require_memory(weights: int) -> None:
    """Refuses a layer with more weights than this machine can hold, before they are allocated."""
    if 4 * weights > hardware.memory():
        raise UsageError(f"one layer of the network needs {4 * weights / 1e9:,.0f} GB. Make it smaller.")


class MLP(nn.Sequential):
    def __init__(self, inputs: int, hidden: Sequence[int], activation: Activation) -> None:
        widths = [inputs, *hidden]
        require_memory(max(map(math.prod, pairwise(widths)), default=0))
        super().__init__(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())))
        self.features = widths[-1]


class Encoded(NamedTuple):
    """Is what an encoder returns that also has features for each entity, which a pick then goes by."""

    features: Tensor  # of the whole leaf, [N, features]
    entities: Tensor  # [N, slots, entity_features + 1], whose last column is 1 where there is one


def has_free_shapes(x: Tensor) -> bool:
    """Says whether work may follow a tensor's values. On a GPU that would stall, and a traced graph cannot."""
    return x.is_cpu and not torch.compiler.is_compiling()


def trimmed(entities: Tensor) -> Tensor:
    """Leaves out the last slots of [N, slots, W + 1] that no row fills, where that saves time."""
    if not has_free_shapes(entities):
        return entities
    filled = entities[..., -1].any(0).nonzero()
    return entities[:, : int(filled[-1]) + 1 if len(filled) else 1]


def for_each_entity(module: nn.Module, entities: Tensor, context: Tensor | None) -> Tensor:
    """Runs a module on each of [N, slots, W + 1] beside its row's `context` [N, C]. Empty slots get zeros."""
    present = entities[..., -1] > 0
    if not has_free_shapes(entities):
        seen = [entities[..., :-1]] + ([] if context is None else [context[:, None].expand(-1, entities.shape[1], -1)])
        return module(torch.cat(seen, 2)) * present[..., None]
    places = present.flatten().nonzero()[:, 0]
    seen = [entities.flatten(0, 1).index_select(0, places)[:, :-1]]
    seen += [] if context is None else [context.index_select(0, places // entities.shape[1])]
    results = module(torch.cat(seen, 1))
    return (
        results.new_zeros(present.numel(), results.shape[1]).index_copy(0, places, results).unflatten(0, present.shape)
    )


def pool(entities: Tensor, present: Tensor, runners_up: bool = False) -> Tensor:
    """Returns the mean and the maximum of the `entities` [N, slots, W] that are present, and their log count.

    With `runners_up` the second largest values follow the maxima. They tell whether two entities share a feature, and
    by how much the best one leads.
    """
    there = present[..., None]
    count = there.sum(1, dtype=torch.float32)
    mean = (entities * there).sum(1) / count.clamp(min=1)
    ranked = entities.masked_fill(~there, -math.inf)
    most, winner = ranked.max(1)
    pooled = [mean, most.masked_fill(count == 0, 0)]
    if runners_up:
        pooled.append(ranked.scatter(1, winner[:, None], -math.inf).max(1)[0].masked_fill(count < 2, 0))
    return torch.cat([*pooled, (1 + count).log()], 1)


class CNN(nn.Module):
    """Runs convolutions and then one dense layer, channels-last throughout."""

    def __init__(
        self, shape: Sequence[int], layers: Sequence[nn.Module], features: int, activation: Activation, side: float
    ) -> None:
        """Pools a feature map whose height or width is above `side`, so that a larger image needs no more weights."""
        super().__init__()
        self.convolutions = nn.Sequential(*layers)
        self.features = features
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.no_grad():
            blank = self.convolutions(torch.zeros(1, *shape).permute(0, 3, 1, 2))
        height, width = (max(1, math.ceil(each / side)) for each in blank.shape[2:])
        if height * width > 1:
            self.convolutions.append(pooling := nn.MaxPool2d((height, width), ceil_mode=True))
            blank = pooling(blank)
        self.dense = MLP(blank.numel(), [features], activation)

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.convolutions(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1))


def nature(shape: Sequence[int], activation: Activation, pools: bool) -> CNN:
    """Builds the network of Mnih et al. 2015."""
    if min(shape[:2]) < SCREEN_SIDE:
        raise UsageError(f"the nature encoder needs {SCREEN_SIDE} pixels a side, not {shape[0]}x{shape[1]}: use grid.")
    convolutions = nn.Conv2d(shape[2], 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    return CNN(
        shape,
        [layer for each in convolutions for layer in (each, activation())],
        512,
        activation,
        8 if pools else math.inf,
    )


def grid(shape: Sequence[int], activation: Activation, pools: bool) -> CNN:
    """Builds MinAtar's network (Young and Tian 2019), with one more strided layer for each doubling of the board."""
    layers = [nn.Conv2d(shape[2], 16, 3, padding=int(min(shape[:2]) < 3)), activation()]
    area = shape[0] * shape[1]
    channels = 16
    while area > 200:
        layers += [nn.Conv2d(channels, 32, 3, 2, 1), activation()]
        area //= 4
        channels = 32
    return CNN(shape, layers, 128, activation, 32 if pools else math.inf)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def resnet(shape: Sequence[int], activation: Activation, pools: bool) -> CNN:
    """Builds IMPALA's deep network (Espeholt et al. 2018)."""
    layers: list[nn.Module] = []
    for before, after in pairwise([shape[2], 16, 32, 32]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(3, 2, 1), _Residual(after), _Residual(after)]
    return CNN(shape, [*layers, nn.ReLU()], 256, activation, 12 if pools else math.inf)


IMAGE_ENCODERS = {"nature": nature, "grid": grid, "resnet": resnet}
ENCODER_NAMES = ("auto", "mlp", *IMAGE_ENCODERS)


def initialise(module: nn.Module, gain: float = 2**0.5) -> None:
    """Makes the weights orthogonal and the biases zero."""
    for name, parameter in module.named_parameters():
        with torch.no_grad():
            if "bias" in name:
                parameter.zero_()
            elif parameter.ndim > 1:  # the gain of a norm stays as it is
                parameter.copy_(nn.init.orthogonal_(torch.empty(parameter.shape), gain))
    for block in module.modules():
        if isinstance(block, _Residual):  # it starts as the identity, or the features would grow with every block
            nn.init.zeros_(block.get_parameter("branch.3.weight"))
