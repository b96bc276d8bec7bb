"""Algorithms that let a test look inside each rank."""

import os
from pathlib import Path

import torch
from torch import distributed, nn

from actorlearner.algorithms import PPO


class Telling(PPO):
    """Leaves its weights, normalisers and gradient steps in `folder` before each update."""

    def __init__(self, policy, optimiser, config, folder):
        super().__init__(policy, optimiser, config)
        self.path = Path(folder, f"rank-{distributed.get_rank()}.pt")
        self.path.with_suffix(".pid").write_text(str(os.getpid()))
        self.lengths, self.steps = [], 0

    def update(self, batch, progress):
        self.lengths.append(len(batch.valid))
        self.steps += int(batch.counted.sum())
        metrics = super().update(batch, progress)
        told = {"weights": self.policy.state_dict(), "updates": self.optimiser.updates}
        torch.save(told | {"lengths": self.lengths, "steps": self.steps}, self.path)
        return metrics


class Lopsided(nn.Module):
    """One parameter gets a gradient on rank 1 alone, and another on no rank."""

    def __init__(self, space):
        super().__init__()
        self.layer, self.rare, self.unused = nn.Linear(space.shape[0], 4), nn.Linear(4, 4), nn.Linear(1, 1)

    def forward(self, x):
        return self.rare(self.layer(x)) if distributed.get_rank() == 1 else self.layer(x)
