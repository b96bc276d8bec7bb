"""Dense layers in NumPy, for one CPU thread in fp32. Their gradients are written out, and have none of their own.

NumPy's BLAS is never much slower than torch's, and on AMD's cores or narrow layers it is up to twice as fast.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# Without AVX-512, NumPy's and torch's tanh each take three times as long as torch's sigmoid.
BY_SIGMOID = torch.backends.cpu.get_cpu_capability() == "AVX2"
# With it, OpenBLAS has kernels for products of up to a million terms that take a quarter less time.
BY_BLOCKS = torch.backends.cpu.get_cpu_capability() == "AVX512"
_BLOCK = 128  # columns
ACTIVATIONS = ("tanh", "relu")
_quiet = np.errstate(all="ignore")  # the optimiser and the sampler deal with numbers that are not finite


def suits(x: Tensor) -> bool:
    # With more threads, NumPy's pool would fight with torch's.
    return (
        x.is_cpu and x.dtype == torch.float32 and torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    large = len(x) * weight.numel() >= 2**20  # or else the call costs more than it saves
    return _Linear.apply(x, weight, bias) if large and suits(x) else functional.linear(x, weight, bias)


def mlp(x: Tensor, parameters: Sequence[Tensor], activation: str) -> Tensor:
    """Maps [N, inputs] to [outputs, N]. `parameters` are weights and biases in turn; the last layer is linear."""
    return _Mlp.apply(x, activation, *parameters)


class NumpyMLP:
    """Runs an MLP on a fixed number of columns, in which a layer is one product and one pass.

    Each layer's input has a row of ones for the bias. Where tanh(z) is 2 sigmoid(2z) - 1, only the sigmoid is
    computed, and the rest is folded into the matrices on either side of it.
    """

    def __init__(self, parameters: Sequence[Tensor], activation: str, columns: int) -> None:
        self._kind = "sigmoid" if activation == "tanh" and BY_SIGMOID else activation
        self._matrices: list[np.ndarray] = []
        self._layers: list[np.ndarray] = []
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            self._matrices.append(np.concatenate([weight.detach().numpy(), bias.detach().numpy()[:, None]], 1))
            self._layers.append(np.empty((weight.shape[1] + 1, columns), np.float32))
            self._layers[-1][-1] = 1
        self.inputs, *self._hidden = (layer[:-1] for layer in self._layers)
        self._tensors = list(map(torch.from_numpy, self._hidden))
        if self._kind == "sigmoid":
            self._fold()

    @_quiet
    def _fold(self) -> None:
        for below, above in zip(self._matrices, self._matrices[1:], strict=False):
            below *= 2
            above[:, -1] -= above[:, :-1].sum(1)
            above[:, :-1] *= 2

    @_quiet
    def forward(self) -> np.ndarray:
        """Returns the outputs for what has been written into `inputs`."""
        for matrix, below, hidden, tensor in zip(
            self._matrices, self._layers, self._hidden, self._tensors, strict=False
        ):
            _product(matrix, below, hidden)
            if self._kind == "tanh":
                np.tanh(hidden, out=hidden)
            else:
                tensor.sigmoid_() if self._kind == "sigmoid" else tensor.relu_()
        return self._matrices[-1] @ self._layers[-1]

    @_quiet
    def backward(self, gradient: np.ndarray) -> list[np.ndarray]:
        """Returns the parameters' gradients, given that of the last outputs."""
        found, folded = list[np.ndarray](), self._kind == "sigmoid"
        for depth in reversed(range(len(self._matrices))):
            both = gradient @ self._layers[depth].T
            if folded and depth < len(self._hidden):
                both *= 2
            weight, bias = both[:, :-1], both[:, -1]
            found += [bias.copy(), 2 * weight - bias[:, None] if folded and depth else weight.copy()]
            if depth:
                gradient = _product(self._matrices[depth][:, :-1].T, gradient, np.empty_like(self._hidden[depth - 1]))
                inner, after = torch.from_numpy(gradient), self._tensors[depth - 1]
                if self._kind == "relu":
                    torch.ops.aten.threshold_backward.grad_input(inner, after, 0, grad_input=inner)
                else:
                    getattr(torch.ops.aten, f"{self._kind}_backward").grad_input(inner, after, grad_input=inner)
        return found[::-1]


def _product(matrix: np.ndarray, columns: np.ndarray, out: np.ndarray) -> np.ndarray:
    done = out.shape[1] // _BLOCK * _BLOCK if BY_BLOCKS and 10**5 < matrix.size * _BLOCK <= 10**6 else 0
    if done:
        blocks, results = (each[:, :done].reshape(len(each), -1, _BLOCK).swapaxes(0, 1) for each in (columns, out))
        np.matmul(matrix, blocks, out=results)
    if done < out.shape[1]:
        np.matmul(matrix, columns[:, done:], out=out[:, done:])
    return out


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, activation: str, *parameters: Tensor) -> Tensor:
        context.mlp = NumpyMLP(parameters, activation, len(x))
        context.mlp.inputs[:] = x.numpy().T
        return torch.from_numpy(context.mlp.forward())

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *map(torch.from_numpy, context.mlp.backward(gradient.contiguous().numpy()))


class _Linear(torch.autograd.Function):
    @staticmethod
    @_quiet
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        inputs, matrix = x.detach().numpy(), weight.detach().numpy()
        # A few rows are multiplied faster from the right.
        return torch.from_numpy((matrix @ inputs.T).T.copy() if len(x) <= 64 else inputs @ matrix.T).add_(bias)

    @staticmethod
    @once_differentiable
    @_quiet
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        (inputs, matrix), outer = (each.detach().numpy() for each in context.saved_tensors), gradient.numpy()
        onward = torch.from_numpy(outer @ matrix) if context.needs_input_grad[0] else None
        return onward, torch.from_numpy(outer.T @ inputs), gradient.sum(0)
