"""The workload's network, for the peers that take one from their user."""

from typing import Any

import trial
from torch import Tensor, nn


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        if trial.WORKLOAD == "pong":
            width, actions = 512, 6
            layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
            layers += [nn.ReLU(), nn.Flatten(), nn.Linear(3136, width), nn.ReLU()]
        else:
            width, actions = 64, 2
            layers = [nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        self.trunk, self.actor, self.critic = nn.Sequential(*layers), nn.Linear(width, actions), nn.Linear(width, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, {self.actor: 0.01, self.critic: 1}.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def forward(self, observations: Tensor, state: Any = None) -> tuple[Tensor, Tensor]:
        features = self.trunk(observations if observations.is_floating_point() else observations / 255)
        return self.actor(features), self.critic(features)

    forward_eval = forward
