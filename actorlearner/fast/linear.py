"""Runs a large dense layer's products natively. Torch's BLAS takes up to twice as long on AMD's cores."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from actorlearner.fast.native import binding

_LEAST_WEIGHTS = 2**12
_LEAST_WORK = 2**20  # multiply-adds, below which the call costs more than it saves


class NativeLinear(nn.Linear):
    @staticmethod
    def suits(layer: nn.Linear) -> bool:
        return layer.weight.numel() >= _LEAST_WEIGHTS

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if torch.compiler.is_compiling() else linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns what `functional.linear` does, but can be differentiated only once."""
    one_core_in_fp32 = (
        x.is_cpu and x.dtype == torch.float32 and torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
    )
    if one_core_in_fp32 and len(x) * weight.numel() >= _LEAST_WORK and isinstance(binding.load(), binding.Kernels):
        return _Linear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def product(kernels: Any, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns `left @ right`. Transposed factors are read in place."""
    out = np.empty((len(left), right.shape[1]), np.float32)
    factors: dict[str, Any] = {}
    for name, matrix in (("left", left), ("right", right)):
        transposed = matrix.flags.f_contiguous
        factors |= {name: matrix.ravel("F" if transposed else "C"), f"{name}_transposed": transposed}
    kernels.run(binding.STRUCTS["Product"](rows=len(left), inner=len(right), columns=out.shape[1], out=out, **factors))
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        inputs, matrix, kernels = x.detach().numpy(), weight.detach().numpy(), binding.load()
        # The right factor is copied, so it should be the smaller one.
        few_rows = len(inputs) < len(matrix)
        result = product(kernels, matrix, inputs.T).T.copy() if few_rows else product(kernels, inputs, matrix.T)
        return torch.from_numpy(result).add_(bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        inputs, matrix = (each.detach().numpy() for each in context.saved_tensors)
        outer, kernels = gradient.numpy(), binding.load()
        onward = torch.from_numpy(product(kernels, outer, matrix)) if context.needs_input_grad[0] else None
        return onward, torch.from_numpy(product(kernels, outer.T, inputs)), gradient.sum(0)
