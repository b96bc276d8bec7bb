"""A frozen pretrained encoder: actors run ResNet-50 and send its features, so the learner never runs it.

pip install transformers
python examples/frozen_resnet.py
actorlearner train --env examples/frozen_resnet.py:Spot --frozen-encoder examples/frozen_resnet.py:ResNet50

The script trains on the same ResNet twice: in the actors alone, and inside the policy, where the learner runs it on
the pixels of every batch in each of PPO's epochs. The first run downloads about 100 MB.
"""

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Spot(gym.Env):
    """Say whether the square is red or blue."""

    observation_space, action_space = gym.spaces.Box(0, 255, (96, 96, 3), np.uint8), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour, (top, left) = int(self.np_random.integers(2)), self.np_random.integers(48, size=2)
        self.image = np.full((96, 96, 3), 90, np.uint8)
        self.image[top : top + 48, left : left + 48] = (0, 0, 255) if self.colour else (255, 0, 0)
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.colour), True, False, {}


class ResNet50(nn.Module):
    """Takes [N, 3, H, W] from 0 to 1."""

    def __init__(self) -> None:
        from transformers import ResNetModel

        super().__init__()
        self.model = ResNetModel.from_pretrained("microsoft/resnet-50").requires_grad_(False)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def train(self, mode: bool = True):
        return super().train(False)

    def forward(self, images):
        return self.model((images - self.mean) / self.deviation).pooler_output.flatten(1)


if __name__ == "__main__":
    import actorlearner

    shared = {"env": Spot, "algo": "ppo", "actors": 1, "envs_per_actor": 8, "rollout_length": 8, "steps": 640}
    shared |= {
        "minibatch_size": 16,
        "clip": 0.3,
        "lr": 1e-3,
        "lr_schedule": "constant",
        "precision": "fp32",
        "quiet": True,
    }
    places = {
        "actors": {"frozen_encoder": ResNet50},
        "learner too": {
            "encoder": lambda space: nn.Sequential(ResNet50(), nn.Linear(2048, 64), nn.ReLU()),
            "normalise_observations": False,
        },
    }
    for place, options in places.items():
        result = actorlearner.train(**shared, **options)
        print(f"in the {place}: {result.steps_per_second:.0f} steps/s, return {result.mean_return_100:.2f}")
