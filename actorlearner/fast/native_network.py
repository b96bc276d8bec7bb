"""Describes a built-in network to the native kernels, which then work on its own tensors."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.policy.cores import Core
from actorlearner.policy.encoders import CNN, MLP
from actorlearner.policy.inputs.entities import Entities, EntityEncoder
from actorlearner.policy.network import Branch, Network, Tower
from actorlearner.policy.picks import Pointer

# Where each parameter's gradient starts in a flat one.
Offsets = Mapping[Tensor, int]

ACTIVATIONS: dict[type, str] = {
    nn.Tanh: "TANH",
    nn.ReLU: "RELU",
    nn.ELU: "ELU",
    nn.GELU: "GELU",
    nn.SiLU: "SILU",
    nn.LeakyReLU: "LEAKY_RELU",
}
_CELLS: dict[type, str] = {nn.GRU: "GRU", nn.LSTM: "LSTM"}
MOST_WEIGHTS = 10**6  # of a layer
TOO_WIDE = "a layer has a million weights, and torch's BLAS is as fast there"
LEAST_LARGE_GRIDS = 3  # of one pass
_LARGE_GRID_WORK = 10**6  # multiply-adds
_MOST_CORE_LAYERS = 8  # as in core.c
_STAMPED = (3, 1, 16)  # the kernel, stride and outputs of the layer that sparse_grid.c has
_REPLACED = "the network's layers have been replaced"


class Unsupported(Exception):
    """The kernels cannot run a network. The message says why."""


def view(tensor: Tensor) -> np.ndarray:
    """Returns an array that shares the tensor's memory."""
    return tensor.detach().numpy()


def as_stored(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Orders the axes of a parameter, or of a tensor of its shape, as the parameter's lie in memory."""
    is_channels_last = parameter.ndim == 4 and not parameter.is_contiguous()
    return tensor.permute(0, 2, 3, 1) if is_channels_last else tensor


def network_struct(network: nn.Module, inputs: NativeInputs, offsets: Offsets | None = None) -> Struct:
    """Describes a whole network, or raises Unsupported. Without `offsets` it can only be run forwards."""
    if type(network) is not Network:
        raise Unsupported("the network is your own")
    if type(network.output) is not nn.Linear:
        raise Unsupported(_REPLACED)
    if len(list(network.parameters())) < len(list(network.named_parameters(remove_duplicate=False))):
        raise Unsupported("layers share a parameter")  # two threads could add to its gradient at once
    rows = [slice(None)] if len(network.towers) == 1 else [slice(-1), slice(-1, None)]
    towers = [
        _tower_struct(tower, layer_struct(network.output, offsets, own), inputs, offsets)
        for tower, own in zip(network.towers, rows, strict=True)
    ]
    # Where parts of the action depend on a pick, only the towers run natively.
    picks = network.picks if network.picks and not network.picks.extra else None
    pointers = [
        _pointer_struct(pointer, pick["key"], picks.actions.choices[pick["choice"]], inputs, offsets)
        for pointer, pick in zip(network.pointers, picks.decided, strict=True)
    ] if picks else []  # fmt: skip
    pointed = picks.actions.outputs - picks.own if picks else 0
    return STRUCTS["Network"](
        columns=inputs.columns,
        state_size=network.state_size,
        features=network.features,
        outputs=pointed + network.output.out_features,
        tower_count=len(towers),
        towers=towers,
        pointed=pointed,
        pointer_count=len(pointers),
        pointers=pointers,
    )


def is_wide(network: Struct) -> bool:
    """Says whether a network is better trained in torch: it has no core, and a dense layer of a million weights."""
    mlps = [tower.given["mixer"] for tower in network.given["towers"]]
    mlps += [branch.given["mlp"] for branch in _branches(network)]
    widest = max((layer.inputs * layer.outputs for mlp in mlps for layer in mlp.given["layers"]), default=0)
    return not network.state_size and max(widest, network.features * network.outputs) >= MOST_WEIGHTS


def is_plain_mlp(network: Struct) -> bool:
    return not network.state_size and all(branch.kind == CONSTANTS["VECTOR"] for branch in _branches(network))


def has_large_grid(network: Struct) -> bool:
    """Says whether a row costs so much that torch is faster for one or two, which leave most of a vector idle."""
    grids = [branch.given["grid"][0] for branch in _branches(network) if branch.given["grid"]]
    convolutions = [conv for grid in grids for conv in grid.given["layers"]]
    work = sum(c.height * c.width // c.stride**2 * c.layer.inputs * c.layer.outputs for c in convolutions)
    return work > _LARGE_GRID_WORK


def _branches(network: Struct) -> list[Struct]:
    return [branch for tower in network.given["towers"] for branch in tower.given["branches"]]


def layer_struct(layer: nn.Module, offsets: Offsets | None, rows: slice = slice(None)) -> Struct:
    """Describes some of a linear layer's outputs."""
    if type(layer) is not nn.Linear:
        raise Unsupported(_REPLACED)
    return _weights_struct(layer.weight, layer.bias, offsets, rows)


def _weights_struct(weight: Tensor, bias: Tensor | None, offsets: Offsets | None, rows: slice = slice(None)) -> Struct:
    if not (isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter)):
        raise Unsupported(_REPLACED)
    stored = weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight
    if not all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in (stored, bias)):
        raise Unsupported("a parameter is not contiguous fp32 on the CPU")
    matrix = view(stored.flatten(1))[rows]
    first = rows.indices(len(weight))[0]
    return STRUCTS["Layer"](
        inputs=matrix.shape[1],
        outputs=len(matrix),
        weight=matrix,
        bias=view(bias)[rows],
        weight_at=offsets[weight] + first * matrix.shape[1] if offsets else -1,
        bias_at=offsets[bias] + first if offsets else -1,
    )


def mlp_struct(layers: list[Struct], activation: int) -> Struct:
    return STRUCTS["Mlp"](depth=len(layers), layers=layers, activation=activation)


def hidden_layers(mlp: Iterable[nn.Module], offsets: Offsets | None) -> list[Struct]:
    """Describes the linear layers among linear layers and activations in turn."""
    return [layer_struct(layer, offsets) for layer in list(mlp)[::2]]


def activation_of(*sequences: Iterable[nn.Module]) -> int:
    """Returns the activation that follows each layer of these sequences of layers and activations in turn."""
    listed = [list(each) for each in sequences]
    activations = [activation for each in listed for activation in each[1::2]]
    kind = type(activations[0]) if activations else nn.ReLU
    if kind not in ACTIVATIONS or any(len(each) % 2 for each in listed):
        raise Unsupported(_REPLACED)
    usual = {repr(kind()), repr(nn.ReLU(inplace=True))}  # the kernels know no other slope, say
    if any(type(activation) is not kind or repr(activation) not in usual for activation in activations):
        raise Unsupported(_REPLACED)
    return CONSTANTS[ACTIVATIONS[kind]]


def _plain(mlp: nn.Module) -> MLP:
    if type(mlp) is not MLP:
        raise Unsupported(_REPLACED)
    return mlp


def _tower_struct(tower: nn.Module, output: Struct, inputs: NativeInputs, offsets: Offsets | None) -> Struct:
    if type(tower) is not Tower:
        raise Unsupported(_REPLACED)
    mixer = _plain(tower.mixer)
    return STRUCTS["Tower"](
        branch_count=len(tower.branches),
        branches=[_branch_struct(branch, inputs, offsets) for branch in tower.branches],
        mixer=mlp_struct(hidden_layers(mixer, offsets), activation_of(mixer)),
        core=_core_struct(tower.core, offsets),
        output=output,
    )


def _core_struct(core: nn.Module | None, offsets: Offsets | None) -> Struct:
    if core is None:
        return STRUCTS["Core"](cell=0, depth=0, from_inputs=[], from_state=[])
    if type(core) is not Core or type(rnn := core.rnn) not in _CELLS:
        raise Unsupported(_REPLACED)
    if rnn.dropout or rnn.bidirectional or rnn.proj_size or rnn.batch_first or not rnn.bias:
        raise Unsupported(_REPLACED)
    if rnn.num_layers > _MOST_CORE_LAYERS:
        raise Unsupported(f"the core has more than {_MOST_CORE_LAYERS} layers")

    def layers(of: str) -> list[Struct]:
        names = [f"{of}_l{number}" for number in range(rnn.num_layers)]
        return [_weights_struct(getattr(rnn, f"weight_{n}"), getattr(rnn, f"bias_{n}"), offsets) for n in names]

    cell = CONSTANTS[_CELLS[type(rnn)]]
    return STRUCTS["Core"](cell=cell, depth=rnn.num_layers, from_inputs=layers("ih"), from_state=layers("hh"))


def _branch_struct(branch: nn.Module, inputs: NativeInputs, offsets: Offsets | None) -> Struct:
    if type(branch) is not Branch:
        raise Unsupported(_REPLACED)
    if branch.kind == "own":
        raise Unsupported("an encoder is your own")
    if type(branch.encoder) not in _ENCODERS:
        raise Unsupported(f"the kernels lack the encoder of the kind {branch.kind}")
    fields = _ENCODERS[type(branch.encoder)](branch.encoder, branch, inputs, offsets)
    return STRUCTS["Branch"](**{"embedding": None, "grid": None, "set": None} | fields)


def _vector_fields(mlp: MLP, branch: Branch, inputs: NativeInputs, offsets: Offsets | None) -> dict[str, object]:
    keys = branch.keys
    if any(isinstance(inputs.spec(key), Entities) for key in keys):
        raise Unsupported("an MLP reads a Sequence")
    layers = hidden_layers(mlp, offsets)
    activation = activation_of(mlp)
    spans = inputs.spans(keys)
    if not (layers and any(span.one_hot for span in spans)):
        return {"kind": CONSTANTS["VECTOR"], "inputs": inputs.struct(keys), "mlp": mlp_struct(layers, activation)}
    described = [STRUCTS["Span"](**span._asdict()) for span in spans]
    return {
        "kind": CONSTANTS["EMBEDDING"],
        "inputs": inputs.struct(keys, looks_up=True),
        "embedding": [STRUCTS["Embedding"](layer=layers[0], span_count=len(spans), spans=described)],
        "mlp": mlp_struct(layers[1:], activation),
    }


def _grid_fields(cnn: CNN, branch: Branch, inputs: NativeInputs, offsets: Offsets | None) -> dict[str, object]:
    keys = branch.keys
    leaf = inputs.spec(keys[0]).leaf
    if leaf.is_screen:
        raise Unsupported("the network sees a screen")
    height, width, _ = leaf.shape
    layers = []
    for conv in list(cnn.convolutions)[::2]:
        if type(conv) is not nn.Conv2d:
            raise Unsupported("the image's encoder has more than convolutions")
        kernel, stride, padding = (_square(sides) for sides in (conv.kernel_size, conv.stride, conv.padding))
        if conv.groups != 1 or conv.dilation != (1, 1) or conv.padding_mode != "zeros" or padding >= kernel:
            raise Unsupported(_REPLACED)
        layer = _weights_struct(conv.weight, conv.bias, offsets)
        sizes = {"height": height, "width": width, "channels": conv.in_channels}
        layers.append(STRUCTS["GridLayer"](**sizes, kernel=kernel, stride=stride, padding=padding, layer=layer))
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    if not layers:
        raise Unsupported(_REPLACED)
    first = layers[0]
    flags = inputs.holds_flags(keys[0]) and (first.kernel, first.stride, first.layer.outputs) == _STAMPED
    return {
        "kind": CONSTANTS["GRID"],
        "inputs": inputs.struct(keys),
        "grid": [STRUCTS["Grid"](depth=len(layers), layers=layers, flags=flags)],
        "mlp": mlp_struct(hidden_layers(_plain(cnn.dense), offsets), activation_of(cnn.convolutions, cnn.dense)),
    }


def _square(sides: tuple[int, ...] | str) -> int:
    if isinstance(sides, str) or sides[0] != sides[1]:
        raise Unsupported(_REPLACED)
    return sides[0]


def _set_fields(
    encoder: EntityEncoder, branch: Branch, inputs: NativeInputs, offsets: Offsets | None
) -> dict[str, object]:
    activation = activation_of(_plain(encoder.each), _plain(encoder.pooled))
    described = STRUCTS["Set"](
        **_entity_fields(branch.keys[0], inputs),
        context=[inputs.struct(branch.context)] if branch.context else None,
        each=mlp_struct(hidden_layers(encoder.each, offsets), activation),
        runners_up=encoder.runners_up,
    )
    return {
        "kind": CONSTANTS["SET"],
        "inputs": inputs.struct(branch.keys),
        "set": [described],
        "mlp": mlp_struct(hidden_layers(encoder.pooled, offsets), activation),
    }


def _entity_fields(key: str, inputs: NativeInputs, most: float = math.inf) -> dict[str, object]:
    slots, columns = (1, 1) if inputs.is_silent(key) else inputs.spec(key).shape
    return {"capacity": min(slots, most), "first_column": inputs.first_column(key), "entity_columns": columns}


def _pointer_struct(
    pointer: nn.Module, key: str, logits: slice, inputs: NativeInputs, offsets: Offsets | None
) -> Struct:
    if type(pointer) is not Pointer or type(pointer.scores) is not nn.Sequential:
        raise Unsupported(_REPLACED)
    *hidden, score = pointer.scores
    each = mlp_struct(hidden_layers(hidden, offsets), activation_of(hidden))
    entities = _entity_fields(key, inputs, logits.stop - logits.start)
    return STRUCTS["Pointer"](
        inputs=inputs.struct([key]),
        set=STRUCTS["Set"](**entities, context=None, each=each, runners_up=False),
        context=layer_struct(pointer.context, offsets),
        score=layer_struct(score, offsets),
        first_logit=logits.start,
    )


# For each built-in encoder, the function that gives the fields of its `Branch`.
_ENCODERS: dict[type, Callable[..., dict[str, object]]] = {
    MLP: _vector_fields,
    CNN: _grid_fields,
    EntityEncoder: _set_fields,
}
