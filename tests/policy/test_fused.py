import pytest
import torch
from torch import nn

from actorlearner.policy.encoders import MLP


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03), (torch.float16, 0.01)])
def test_fused_layers_agree_with_plain_ones(dtype, tolerance):
    torch.manual_seed(0)
    mlp, x, weights = MLP(5, [16, 8], nn.Tanh), torch.randn(5, 300, requires_grad=True), torch.randn(300, 8)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        fast = mlp(x.T).float()
    results = [
        (y, *torch.autograd.grad((y * weights).sum(), [x, *mlp.parameters()])) for y in (fast, nn.Sequential(*mlp)(x.T))
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() < tolerance * expected.abs().max()
