"""The workload's network, for the peers that take one from their user."""

from typing import Any

import trial
from torch import Tensor, nn

MLP_WIDTH = 64


def cartpole_layers() -> list[nn.Module]:
    return [nn.Linear(4, MLP_WIDTH), nn.Tanh(), nn.Linear(MLP_WIDTH, MLP_WIDTH), nn.Tanh()]


class Network(nn.Module):
    """Has the methods that PufferLib asks for. Its LSTM goes between the trunk and the heads."""

    is_continuous = False

    def __init__(self) -> None:
        super().__init__()
        if trial.WORKLOAD == "pong":
            width, actions = 512, 6
            layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
            layers += [nn.ReLU(), nn.Flatten(), nn.Linear(3136, width), nn.ReLU()]
        else:
            width, actions = trial.CORE_SIZE if trial.RECURRENT else MLP_WIDTH, 2
            layers = cartpole_layers()
        self.trunk, self.actor, self.critic = nn.Sequential(*layers), nn.Linear(width, actions), nn.Linear(width, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, {self.actor: 0.01, self.critic: 1}.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def encode_observations(self, observations: Tensor, state: Any = None) -> Tensor:
        return self.trunk(observations if observations.is_floating_point() else observations / 255)

    def decode_actions(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(features), self.critic(features)

    def forward(self, observations: Tensor, state: Any = None) -> tuple[Tensor, Tensor]:
        return self.decode_actions(self.encode_observations(observations))

    forward_eval = forward
