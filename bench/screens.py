"""A tensor env of Atari's shapes that costs next to nothing, so that the network is all that gpu.py times."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces


class Screens:
    single_observation_space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    single_action_space = spaces.Discrete(6)

    def __init__(self, num_envs: int, device: str) -> None:
        self.screens = torch.randint(256, (num_envs, 84, 84, 4), dtype=torch.uint8, device=device)
        self.clocks = torch.arange(num_envs, device=device)

    def reset(self, *, seed: int | None = None) -> tuple[Any, ...]:
        return self.screens, {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        ended = self.clocks.add_(1) % 100 == 0
        return self.screens.add_(1), (actions == 0).float(), ended, torch.zeros_like(ended), {}
