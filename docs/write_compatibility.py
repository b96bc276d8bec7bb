"""Writes compatibility.md from the checks that start a run. A test checks that it is current."""

import logging
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, OneOf, Sequence, Text, Tuple

from actorlearner import UsageError
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.launch.request import gather
from actorlearner.launch.resolve import resolve

HEAD = """# What works with what

<!-- Written by `python docs/write_compatibility.py`. -->

This table comes from the checks that start a run, and a test sees every layer learn in each combination they accept.
One that is marked "no" gets an error or a warning before training, with the reason. The pages on
[several agents](several-agents.md#limits), [central inference](scaling.md#central-inference) and
[tensor envs](gpu.md#limits-of-tensor-envs) say which of those features do not go together.
"""
VECTOR = Box(-1, 1, (2,))


class Sampled(gym.Env):
    """Gives random observations for five steps, and pays more for each."""

    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        self.observation_space = observations
        self.action_space = actions

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action: object) -> tuple:
        self.steps += 1
        obs = self.observation_space.sample()
        reward = [-self.steps, self.steps] if isinstance(self.action_space, Tuple) else self.steps
        if isinstance(obs, dict) and "desired_goal" in obs:
            reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {})
        return obs, reward, False, self.steps == 5, {"steps": self.steps}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: object) -> np.ndarray:
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class Batched:
    """Is a tensor env that never ends."""

    single_observation_space = VECTOR

    def __init__(self, actions: gym.Space, num_envs: int, device: str) -> None:
        import torch

        self.single_action_space = actions
        self.zeros = torch.zeros(num_envs, 2, device=device)

    def reset(self, *, seed: int | None = None) -> tuple:
        return self.zeros, {}

    def step(self, actions: object) -> tuple:
        obs = self.zeros.clone().uniform_(-1, 1)
        return obs, obs[:, 0], self.zeros[:, 0] > 0, self.zeros[:, 0] > 0, {}


def cases(algo: str) -> dict[str, dict[str, object]]:
    """Returns each row's options. Where a row is not about actions, the algorithm gets a kind that it takes."""
    usual = VECTOR if algo == "sac" else Discrete(2)

    def env(observations: gym.Space = VECTOR, actions: gym.Space = usual) -> dict[str, object]:
        return {"env": partial(Sampled, observations, actions)}

    game = env(Tuple([VECTOR] * 2), Tuple([usual] * 2)) | {"tuple_agents": True}
    found = {
        "Discrete actions": env(actions=Discrete(2)),
        "Multi-discrete actions": env(actions=MultiDiscrete([2, 3])),
        "Continuous actions with bounds": env(actions=VECTOR),
        "Continuous actions without bounds": env(actions=Box(-np.inf, np.inf, (2,))),
        "Discrete and continuous actions together": env(actions=Dict(gear=Discrete(2), wheel=VECTOR)),
        "Images": env(Box(0, 255, (8, 8, 3), np.uint8)),
        "Dict and Tuple observations": env(Dict(a=VECTOR, b=Tuple([Discrete(3), VECTOR]))),
        "Sequence observations": env(Sequence(VECTOR)),
        "Graph observations": env(Graph(VECTOR, VECTOR)),
        "Text and OneOf observations": env(Dict(a=Text(3, charset="ab "), b=OneOf([Discrete(2), VECTOR]))),
        "`--picks`": env(Sequence(VECTOR), Discrete(32)) | {"picks": ["observation"]},
        "`--critic-only`": env(Dict(a=VECTOR, b=VECTOR)) | {"critic_only": ["b"]},
        "`--core lstm` or `gru`": env() | {"core": "lstm"},
        "`--hindsight`": env(Dict(achieved_goal=VECTOR, desired_goal=VECTOR)) | {"hindsight": True},
        "`--limit`": env() | {"limit": {"steps": 10}},
        "`--duration-key`": env() | {"duration_key": "steps"},
        "`--env-backend process`": env() | {"env_backend": "process", "env_workers": 1},
        "`--env-backend tensor`": {"env": partial(Batched, usual), "env_backend": "tensor"},
        "Several agents": game,
        "`--central-critic`": game | {"central_critic": True},
        "`--self-play`": game | {"self_play": True},
        "Actors with `--lag free`": env() | {"actors": 1, "lag": "free"},
        "Actors with `--lag 0` or `1`": env() | {"actors": 1, "lag": 1},
        "`--inference central`": env() | {"actors": 1, "inference": "central"},
        "`--learners`": env() | {"learners": 2},
        "`--rank-data split`": env() | {"learners": 2, "actors": 1, "rank_data": "split"},
        "`--rank-data shared`": env() | {"learners": 2, "actors": 1, "rank_data": "shared"},
        "`--cutoff-share`": env() | {"learners": 2, "cutoff_share": 0.5},
    }
    return {row: {"algo": algo, "actors": 0, "envs_per_actor": 2} | options for row, options in found.items()}


def is_accepted(options: dict[str, object]) -> bool:
    """Returns whether a run would start with these options, and would read them all."""
    logger, warnings = logging.getLogger("actorlearner"), BufferingHandler(100)
    logger.addHandler(warnings)
    try:
        resolve(gather(None, options), "train")
    except UsageError:
        return False
    finally:
        logger.removeHandler(warnings)
    return not any("no effect" in record.getMessage() for record in warnings.buffer)


def page() -> str:
    columns = {algo: cases(algo) for algo in BUILT_IN}
    lines = [HEAD, f"| | {' | '.join(f'`{algo}`' for algo in columns)} |", "|---" * (len(columns) + 1) + "|"]
    for row in columns["ppo"]:
        cells = ("yes" if is_accepted(column[row]) else "**no**" for column in columns.values())
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    Path(__file__).with_name("compatibility.md").write_text(page(), "utf-8")
