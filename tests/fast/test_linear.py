"""The native dense layer agrees with torch's."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from actorlearner import hardware
from actorlearner.fast.linear import linear, product


@pytest.mark.parametrize("seed", range(16))
def test_a_product_is_numpys_for_any_shape_and_layout(kernels, seed):
    rng = np.random.default_rng(seed)
    rows, inner, columns = rng.choice([1, 2, 5, 11, 16, 64, 75, 300], 3)
    left, right = rng.standard_normal((rows, inner), np.float32), rng.standard_normal((inner, columns), np.float32)
    found = product(kernels, np.asarray(left, order="CF"[seed % 2]), np.asarray(right, order="CF"[seed // 2 % 2]))
    np.testing.assert_allclose(found, left @ right, atol=1e-4)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(17, 520, 130), (300, 100, 37)])
def test_a_large_layer_has_torchs_outputs_and_gradients(kernels, rows, inputs, outputs):
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((rows, inputs), (outputs, inputs), (outputs,))]
    outer = torch.randn(rows, outputs)
    with hardware.computing(1):
        found, expected = (
            (y, *torch.autograd.grad(y, given, outer)) for y in (linear(*given), functional.linear(*given))
        )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)
    assert kernels.calls == ["Product"] * 3
