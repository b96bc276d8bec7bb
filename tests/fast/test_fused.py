import pytest
import torch
from torch import nn

from actorlearner.fast import fused
from actorlearner.fast.modules import FastMLP
from tests.fast.test_networks import calls_of


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03), (torch.float16, 0.01)])
def test_fused_layers_agree_with_plain_ones(dtype, tolerance, monkeypatch):
    if not fused.available(dtype):
        pytest.skip("this CPU or build has no such kernel")
    calls = calls_of(monkeypatch, fused, "_kernel")
    torch.manual_seed(0)
    mlp, x, weights = FastMLP(5, [16, 8], nn.Tanh), torch.randn(5, 300, requires_grad=True), torch.randn(300, 8)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        fast = mlp(x.T).float()
    assert len(calls) == 2
    results = [
        (y, *torch.autograd.grad((y * weights).sum(), [x, *mlp.parameters()])) for y in (fast, nn.Sequential(*mlp)(x.T))
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() < tolerance * expected.abs().max()
