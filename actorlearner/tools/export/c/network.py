"""Writes the C of the actor's tower and of the output layer."""

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.data.spaces.conversion import as_array
from actorlearner.policy.cores import Core
from actorlearner.policy.encoders import CNN
from actorlearner.policy.inputs.entities import EntityEncoder
from actorlearner.policy.network import Branch, Tower
from actorlearner.tools.export.c.code import BLOCK, Code, Vector, comment, literal, offset
from actorlearner.tools.export.c.inputs import Inputs


def features(code: Code, tower: Tower, inputs: Inputs, shapes: dict[str, tuple[int, ...]]) -> Vector:
    """Returns the features of a tower, whose leaves have these `shapes` once they are normalised."""
    parts = [_branch(code, branch, inputs, shapes) for branch in tower.branches if isinstance(branch, Branch)]
    x = layers(code, tower.mixer, code.joined(parts))
    return _core(code, tower.core, x) if tower.core else x


def layers(code: Code, modules: nn.Sequential, x: Vector) -> Vector:
    for module in modules:
        x = dense(code, module.weight, module.bias, x) if isinstance(module, nn.Linear) else _activated(code, module, x)
    return x


def dense(code: Code, weight: Tensor, bias: Tensor, x: Vector) -> Vector:
    y = code.array("x", -(-len(weight) // BLOCK) * BLOCK)
    code.add(f"dense({x}, {x.size}, {_in_blocks(code, weight, bias)}, {len(weight)}, {y});")
    return Vector(y.pointer, len(weight))


def _in_blocks(code: Code, weight: Tensor, bias: Tensor) -> str:
    rows = np.pad(as_array(torch.cat([bias[:, None], weight], 1)), ((0, -len(weight) % BLOCK), (0, 0)))
    return code.constant("weights", rows.reshape(-1, BLOCK, rows.shape[1]).transpose(0, 2, 1))


def _activated(code: Code, activation: nn.Module, x: Vector) -> Vector:
    code.add(f"apply_{type(activation).__name__.lower()}({x}, {x.size});")
    return x


def _branch(code: Code, branch: Branch, inputs: Inputs, shapes: dict[str, tuple[int, ...]]) -> Vector:
    encoder, key = branch.encoder, branch.keys[0]
    code.add("", comment(f"Reads {', '.join(map(repr, branch.keys))}.").replace("\n", ""))
    if isinstance(encoder, EntityEncoder):
        return _set(code, encoder, inputs, key, [inputs.flat(each) for each in branch.context or ()])
    x = code.joined([inputs.flat(each) for each in branch.keys])
    if isinstance(encoder, CNN):
        return layers(code, encoder.dense, _convolved(code, encoder.convolutions, x, *shapes[key]))
    assert isinstance(encoder, nn.Sequential)
    return layers(code, encoder, x)


def _convolved(code: Code, modules: nn.Sequential, x: Vector, height: int, width: int, channels: int) -> Vector:
    for module in modules:
        if not isinstance(module, nn.Conv2d):
            x = _activated(code, module, x)
            continue
        assert module.bias is not None and module.out_channels % BLOCK == 0
        side, stride, padding = module.kernel_size[0], module.stride[0], int(module.padding[0])
        rows, columns = ((each + 2 * padding - side) // stride + 1 for each in (height, width))
        weights = _in_blocks(code, module.weight.permute(0, 2, 3, 1).flatten(1), module.bias)
        y = code.array("x", rows * columns * module.out_channels)
        with code.block(f"for (int i = 0; i < {rows * columns}; i++)"):
            pixels = code.array("pixels", side * side * channels)
            corner = f"i / {columns} * {stride} - {padding}, i % {columns} * {stride} - {padding}"
            code.add(f"patch({x}, {height}, {width}, {channels}, {corner}, {side}, {pixels});")
            channels = module.out_channels
            code.add(f"dense({pixels}, {pixels.size}, {weights}, {channels}, {y} + i * {channels});")
        x, height, width = y, rows, columns
    return x


def _set(code: Code, encoder: EntityEncoder, inputs: Inputs, key: str, context: list[Vector]) -> Vector:
    width = encoder.each.features
    pooled, count = code.array("pooled", 3 * width + 1, zeroed=True), code.name("count")
    code.add(f"int {count} = 0;")
    with inputs.each_entity(key) as x:
        code.add(f"pool({layers(code, encoder.each, code.joined([x, *context]))}, {width}, {count}++, {pooled});")
    last = (2 + encoder.runners_up) * width
    code.add(f"{pooled}[{last}] = logf({literal(1)} + (float){count});")
    return layers(code, encoder.pooled, Vector(pooled.pointer, last + 1))


def _core(code: Code, core: Core, x: Vector) -> Vector:
    size, count = core.features, core.rnn.num_layers
    code.add("", comment("Moves the memory on."))
    for layer in range(count):
        state = Vector(offset("state", layer * size), size)
        sums = [
            dense(code, getattr(core.rnn, f"weight_{of}_l{layer}"), getattr(core.rnn, f"bias_{of}_l{layer}"), given)
            for of, given in (("ih", x), ("hh", state))
        ]
        if isinstance(core.rnn, nn.LSTM):
            code.add(f"lstm({sums[0]}, {sums[1]}, {size}, {state}, state + {(count + layer) * size});")
        else:
            code.add(f"gru({sums[0]}, {sums[1]}, {size}, {state});")
        x = state
    return x
