"""Runs a CNN on screens natively, in fp32 on one core, and only where a screen has changed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.fast import changed_patches
from actorlearner.fast.changed_patches import Screens
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Kernels, Struct
from actorlearner.fast.native_network import ACTIVATIONS
from actorlearner.policy.encoders import CNN
from actorlearner.policy.policy import Cache

_WIDEST_VECTOR = 16  # floats
_BLOCK = 64
_STEPS_KEPT = 16  # whole steps' worth of features that an actor has room for, before it starts afresh


class NativeCNN:
    def __init__(self, kernels: Any, cnn: CNN) -> None:
        self._cnn = cnn
        self.kernels = kernels
        self._convolutions = [layer for layer in cnn.convolutions if isinstance(layer, nn.Conv2d)]
        self._dense: Any = cnn.dense[0]
        self._activation = cnn.dense[1]

    @staticmethod
    def suits(cnn: CNN) -> bool:
        """Says whether the kernels can run it, as they can the nature encoder."""
        stack = list(cnn.convolutions)
        if len(cnn.dense) != 2 or type(cnn.dense[0]) is not nn.Linear:
            return False
        activations = {ACTIVATIONS.get(type(layer)) for layer in (*stack[1::2], cnn.dense[1])}
        if len(stack) % 2 or len(activations) > 1 or activations & {None, "GELU", "SILU"} or cnn.features % _BLOCK:
            return False
        return all(
            type(layer) is nn.Conv2d
            and not any(layer.padding)
            and layer.out_channels <= _BLOCK
            and layer.out_channels % _WIDEST_VECTOR == layer.weight[0].numel() % _WIDEST_VECTOR == 0
            for layer in stack[::2]
        )

    def __call__(self, screens: Screens) -> Tensor | None:
        """Returns the features, or None if so much has changed that torch's convolutions are faster."""
        pixels = screens.pixels.contiguous().numpy()
        if screens.cache is not None:
            sums = self._since_last_step(screens, pixels, screens.cache)
        else:
            call = self._describe(screens, pixels, 1, changed_patches.MOST_CHANGED)
            self.kernels.run(call)
            if call.given["changed"] > call.most_changed:
                return None
            parameters = [each for layer in self._convolutions for each in (layer.weight, layer.bias)]
            sums = _Sums.apply(
                self.kernels, call, lambda: self._sums_in_torch(screens), self._dense.weight, *parameters
            )
        return self._activation(sums + self._dense.bias.float())

    def _sums_in_torch(self, screens: Screens) -> Tensor:
        planes = self._cnn.convolutions(screens.normalise(screens.pixels).permute(0, 3, 1, 2))
        return planes.permute(0, 2, 3, 1).flatten(1) @ self._dense.weight.T

    def _since_last_step(self, screens: Screens, pixels: np.ndarray, cache: Cache) -> Tensor:
        last = cache.get(self._cnn)
        if isinstance(last, Struct) and all(
            layer.given["used"] + layer.given["rows"].size <= layer.capacity for layer in last.given["layers"]
        ):
            call = STRUCTS["Encode"](**last.given | {"pixels": pixels, "before": last.given["pixels"]})
        else:
            call = self._describe(screens, pixels, _STEPS_KEPT, math.inf)
        self.kernels.run(call)
        cache[self._cnn] = STRUCTS["Encode"](**call.given | {"pixels": pixels.copy(), "before": None})
        return torch.from_numpy(call.given["sums"])

    def _describe(self, screens: Screens, pixels: np.ndarray, room: int, most_changed: float) -> Struct:
        """Describes a pass, with tables that have `room` for so many times every place of every screen."""
        count, *shape = pixels.shape
        layers = []
        for layer in self._convolutions:
            layers.append(_convolution_struct(layer, shape, count, room))
            shape = [layers[-1].out_height, layers[-1].out_width, layers[-1].outputs]
        mean, weight = getattr(screens.normalise, "mean", None), _floats(self._dense.weight)
        return STRUCTS["Encode"](
            **dict(zip(("screens", "height", "width", "channels"), pixels.shape, strict=True)),
            envs=screens.width,
            pixels=pixels,
            before=None,
            offset=np.zeros(pixels.shape[1:], np.float32) if mean is None else _floats(mean),
            factor=screens.normalise.factor,
            depth=len(layers),
            layers=layers,
            activation=CONSTANTS[ACTIVATIONS[type(self._activation)]],
            features=weight.shape[0],
            flat=weight.shape[1],
            weight=weight,
            packed=_empty(weight.size),
            most_changed=most_changed,
            changed=np.full(1, np.nan),
            sums=_empty(count, weight.shape[0]),
        )


def _convolution_struct(layer: Any, shape: Sequence[int], screens: int, room: int) -> Struct:
    sides = [(shape[axis] - layer.kernel_size[axis]) // layer.stride[axis] + 1 for axis in (0, 1)]
    weight, capacity = _floats(layer.weight.permute(0, 2, 3, 1)), room * screens * math.prod(sides)
    names = "height width channels kernel_height kernel_width stride_down stride_across out_height out_width".split()  # noqa: SIM905
    return STRUCTS["Convolution"](
        **dict(zip(names, (*shape, *layer.kernel_size, *layer.stride, *sides), strict=True)),
        outputs=len(weight),
        screens=screens,
        capacity=capacity,
        weight=weight,
        bias=_floats(layer.bias),
        d_weight=_empty(*weight.shape),
        d_bias=_empty(len(weight)),
        packed=_empty(weight[0].size, _BLOCK),
        rows=np.empty((screens, *sides), np.int32),
        origins=np.empty(capacity, np.int32),
        replaces=np.empty(capacity, np.int32),
        table=_empty(capacity, len(weight)),
        used=np.zeros(1, np.int64),
    )


def _empty(*shape: int) -> np.ndarray:
    """Returns floats that start on a cache line, as torch's do and NumPy's do not."""
    return torch.empty(shape, dtype=torch.float32).numpy()


def _floats(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()


class _Sums(torch.autograd.Function):
    """Gives the dense layer's sums of a pass that has run, as a function of the weights."""

    @staticmethod
    def forward(context: Any, kernels: Kernels, call: Struct, in_torch: Callable, *parameters: Tensor) -> Tensor:
        context.kernels = kernels
        context.call = call
        context.in_torch = in_torch
        context.save_for_backward(*parameters)  # so that torch notices if they change before the backward pass
        return torch.from_numpy(call.given["sums"])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # the gradient is to be differentiated, which only torch can do
            trained = [each for each in context.saved_tensors if each.requires_grad]
            found = iter(torch.autograd.grad(context.in_torch(), trained, gradient, create_graph=True))
            return None, None, None, *(next(found) if each.requires_grad else None for each in context.saved_tensors)
        call, dense = context.call, torch.empty(context.saved_tensors[0].shape)
        d_sums = np.array(gradient.numpy(), order="C")
        context.kernels.run(STRUCTS["EncodeBackward"](forward=call, d_sums=d_sums, d_weight=dense.numpy()))
        gradients = [dense]
        for layer in call.given["layers"]:
            gradients += [
                torch.tensor(layer.given["d_weight"]).permute(0, 3, 1, 2),
                torch.tensor(layer.given["d_bias"]),
            ]
        return None, None, None, *gradients
