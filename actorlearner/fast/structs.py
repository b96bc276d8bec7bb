"""Describes a policy's modules to the native kernels, which then work on its own tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.policy.heads import LOG_STD_RANGE, EpsilonGreedy, Head, JointEpsilonGreedy
from actorlearner.policy.inputs.categories import OneHot
from actorlearner.policy.inputs.image import CentredScreen, NormalisedImage
from actorlearner.policy.network import Network
from actorlearner.policy.normalisers import Input, Normalised
from actorlearner.policy.policy import Policy

# Where each parameter's gradient starts in an optimiser's flat one.
Offsets = Mapping[Tensor, int]

ACTIVATIONS = {
    nn.Tanh: "TANH",
    nn.ReLU: "RELU",
    nn.ELU: "ELU",
    nn.GELU: "GELU",
    nn.SiLU: "SILU",
    nn.LeakyReLU: "LEAKY_RELU",
}
_HEADS = (Head, EpsilonGreedy, JointEpsilonGreedy)  # that `head_struct` describes
_EXACT_INTEGERS = 2**24  # in float32


def head_obstacle(policy: Policy, heads: tuple[type, ...] = _HEADS) -> str | None:
    """Returns why the kernels cannot score the policy's actions, if they cannot."""
    return None if type(policy.head) in heads else f"the kernels lack the head {type(policy.head).__name__}"


def network_obstacle(policy: Policy, heads: tuple[type, ...] = _HEADS) -> str | None:
    """Returns why the kernels cannot run the policy's network, if they cannot."""
    network = policy.network
    if policy.device.type != "cpu":
        return f"the network is on {policy.device.type}"
    if not isinstance(network, Network) or not all(map(_is_one_mlp, _towers(network))):
        return "the network is not a built-in MLP"
    if policy.state_size:
        return "the network has a recurrent core"
    if not all(map(_is_plain_mlp, _encoders(network))) or type(network.output) is not nn.Linear:
        return "the MLP's layers have been replaced"
    if any(map(has_hooks, policy.modules())):
        return "the policy has hooks"
    return head_obstacle(policy, heads)


def has_hooks(module: nn.Module) -> bool:
    """Says whether calling the module does more than `forward`. Torch has no public way to ask."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


class Watch:
    """Notices what would outdate a description of some modules: a parameter that is moved or frozen, or a hook."""

    def __init__(self, *watched: nn.Module) -> None:
        self._modules = [module for each in watched for module in each.modules()]
        self._parameters = [parameter for each in watched for parameter in each.parameters()]
        self._seen: object = None

    def changed(self) -> bool:
        """Says whether anything has changed since the last call. The first call says so too."""
        before = self._seen
        self._seen = [(p.data_ptr(), p.requires_grad) for p in self._parameters], any(map(has_hooks, self._modules))
        return self._seen != before


def _towers(network: Any) -> list[Any]:
    return list(network.towers)


def _is_one_mlp(tower: Any) -> bool:
    return [branch.kind for branch in tower.branches] == ["mlp"] and not tower.mixer


def _encoders(network: nn.Module) -> list[list[Any]]:
    return [list(tower.branches[0].encoder) for tower in _towers(network)]


def _is_plain_mlp(layers: list[Any]) -> bool:
    activations = {type(layer) for layer in layers[1::2]}
    return (
        all(type(layer) is nn.Linear for layer in layers[::2])
        and len(activations) <= 1
        and activations <= {*ACTIVATIONS}
    )


def view(tensor: Tensor) -> np.ndarray:
    """Returns an array that shares the tensor's memory."""
    return tensor.detach().numpy()


class NativeInputs:
    """Lays observations out as rows of floats, and tells the kernels how to normalise them.

    A kind of input that the kernels lack is run in torch, and they take its results as they are.
    """

    def __init__(self, policy: Policy) -> None:
        self._inputs = list(policy.input_of.items())
        self._in_torch = {key for key, each in self._inputs if not _is_known(each)}
        self._normalised: list[tuple[Normalised, slice]] = []
        self._origins: dict[Input, np.ndarray] = {}  # of the leaves that have entries far from zero
        features = sum(math.prod(each.shape) for _, each in self._inputs)
        self._table: dict[str, np.ndarray] = {
            "source": np.zeros(features, np.int64),
            "encoding": np.full(features, CONSTANTS["SCALED"], np.int64),
            "offset": np.zeros(features, np.float32),
            "scale": np.ones(features, np.float32),
            "limit": np.full(features, np.inf, np.float32),
        }
        self.columns, first = 0, 0
        for key, each in self._inputs:
            own = slice(first, first + math.prod(each.shape))
            self.columns += self._describe(None if key in self._in_torch else each, own)
            first = own.stop
        self.struct = STRUCTS["Inputs"](columns=self.columns, features=features, **self._table)

    def _describe(self, normaliser: Input | None, own: slice) -> int:
        """Fills in the table for one leaf's features, and returns how many columns it has."""
        table, columns = self._table, np.arange(own.stop - own.start)
        if isinstance(normaliser, OneHot):
            features, columns = columns, np.repeat(np.arange(len(normaliser.sizes)), normaliser.sizes)
            table["encoding"][own] = CONSTANTS["ONE_HOT"]
            table["offset"][own] = features - view(normaliser.offsets)[columns]
        elif isinstance(normaliser, Normalised):
            table["limit"][own] = normaliser.limit
            self._normalised.append((normaliser, own))
        elif normaliser is not None:
            table["scale"][own] = normaliser.factor
        table["source"][own] = self.columns + columns
        return int(columns[-1]) + 1

    def refresh(self) -> None:
        """Takes over the normalisers' present statistics."""
        self._origins = {}
        for normaliser, own in self._normalised:
            if normaliser.origin is not None and (origin := normaliser.origin.numpy()).any():
                self._origins[normaliser] = origin.flatten()
            self._table["offset"][own] = normaliser.mean.numpy().ravel()
            self._table["scale"][own] = normaliser.scale.numpy().ravel()

    def rows(self, obs: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
        """Returns [*shape, columns] of float32, given arrays or tensors whose leading axes are `shape`."""
        if not math.prod(shape):
            return np.zeros((*shape, self.columns), np.float32)
        parts = []
        for key, normaliser in self._inputs:
            part = obs[key]
            if key in self._in_torch:
                part = normaliser(torch.as_tensor(part).flatten(0, len(shape) - 1))
            part = (part.numpy() if isinstance(part, Tensor) else part).reshape(*shape, -1)
            parts.append(part - self._origins[normaliser] if normaliser in self._origins else part)
        return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.concatenate(parts, -1), np.float32)


def _is_known(normaliser: Input) -> bool:
    if type(normaliser) is OneHot:
        return int(normaliser.offsets.abs().max()) + normaliser.shape[0] < _EXACT_INTEGERS
    return type(normaliser) in (Input, Normalised, NormalisedImage, CentredScreen)


def layer_struct(layer: nn.Linear, offsets: Offsets | None, rows: slice = slice(None)) -> Struct:
    """Describes some of a layer's outputs. Without `offsets` it can only be run forwards."""
    weight, first = view(layer.weight)[rows], rows.indices(layer.out_features)[0]
    return STRUCTS["Layer"](
        inputs=layer.in_features,
        outputs=len(weight),
        weight=weight,
        bias=view(layer.bias)[rows],
        weight_at=offsets[layer.weight] + first * layer.in_features if offsets else -1,
        bias_at=offsets[layer.bias] + first if offsets else -1,
    )


def mlp_struct(hidden: list[Any], last: Struct, offsets: Offsets | None) -> Struct:
    """Describes linear layers and activations in turn, followed by the layer `last`."""
    layers = [*(layer_struct(layer, offsets) for layer in hidden[::2]), last]
    activation = ACTIVATIONS[type(hidden[1])] if hidden else "RELU"
    return STRUCTS["Mlp"](depth=len(layers), layers=layers, activation=CONSTANTS[activation])


def network_struct(network: Any, inputs: NativeInputs, offsets: Offsets | None = None) -> Struct:
    encoders = _encoders(network)
    rows = [slice(None)] if len(encoders) == 1 else [slice(-1), slice(-1, None)]
    towers = [
        mlp_struct(hidden, layer_struct(network.output, offsets, own), offsets)
        for hidden, own in zip(encoders, rows, strict=True)
    ]
    return STRUCTS["Network"](inputs=inputs.struct, tower_count=len(towers), towers=towers)


def head_struct(head: Head, log_std: np.ndarray | None = None, offsets: Offsets | None = None) -> Struct:
    """Describes a head. `log_std` stands in for its parameter, where that is on another device."""
    actions = head.actions
    if log_std is None:
        log_std = np.zeros(0, np.float32) if head.log_std is None else view(head.log_std)
    return STRUCTS["Head"](
        choices=len(actions.sizes),
        logits=actions.logits,
        means=actions.continuous,
        sizes=np.array(actions.sizes, np.int64),
        log_std=log_std,
        log_std_at=offsets[head.log_std] if offsets and head.log_std is not None else 0,
        log_std_min=LOG_STD_RANGE[0],
        log_std_max=LOG_STD_RANGE[1],
    )
