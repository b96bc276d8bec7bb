"""A dense layer and its tanh as one oneDNN kernel. On a CPU that takes under half the time of torch's two."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from actorlearner import hardware

_LEAST_ROWS = 256  # below this the call costs more than it saves


class _DenseTanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = _kernel(x, weight, bias)
        context.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight, y = context.saved_tensors
        inner = torch.ops.aten.tanh_backward(gradient, y)
        return inner @ weight if context.needs_input_grad[0] else None, inner.T @ x, inner.sum(0)


def dense_tanh(layer: nn.Linear, x: Tensor) -> Tensor:
    if x.is_cpu and len(x) >= _LEAST_ROWS and not torch.compiler.is_compiling():
        dtype = hardware.autocast_dtype("cpu")
        if available(dtype):
            return _DenseTanh.apply(x.to(dtype).contiguous(), layer.weight.to(dtype), layer.bias.to(dtype))
    return layer(x).tanh()


@cache
def available(dtype: torch.dtype) -> bool:
    """Tries the kernel out, since it is neither public nor in every build."""
    ones = torch.ones(2, 2, dtype=dtype)
    try:
        return torch.allclose(_kernel(ones, ones / 4, -ones[0]).float(), torch.tensor(-0.5).tanh(), atol=0.01)
    except (AttributeError, RuntimeError):
        return False


def _kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "tanh", [], "")
