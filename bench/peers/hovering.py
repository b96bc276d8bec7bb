"""The example tensor env, and the one way in which every trainer's policy is scored on it."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/tensor_env.py"
Drones = runpy.run_path(str(EXAMPLE))["Drones"]
EPISODES = 1000


@torch.no_grad()
def score(act: Callable[[dict[str, torch.Tensor]], Any]) -> float:
    """Returns the mean return of one new episode of each of many envs."""
    env = Drones(EPISODES, "cpu")
    obs, returns, playing = env.reset(seed=2**31)[0], torch.zeros(EPISODES), torch.ones(EPISODES, dtype=torch.bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = env.step(torch.as_tensor(act(obs)).clamp(-1, 1))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean().item()
