"""The user's encoder of the `encoder` workload, which every system is given."""

from typing import Any

from torch import nn

FEATURES = 64


def encoder(observation_space: Any) -> nn.Module:
    inputs = observation_space.shape[0]
    return nn.Sequential(nn.Linear(inputs, 64), nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, FEATURES), nn.SiLU())
