"""Trains the presets of games over several seeds, and scores each final policy on episodes of its own.

A run of `foraging` stops once its training return passes 0.85, unless --whole is given. `spread-sb3` is
Stable-Baselines3's PPO with one policy for all agents, in the steps of the preset `spread`.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from measure import ACTORLEARNER

import actorlearner
from actorlearner.config import imports, loading

# The figure that ends a run early, its mark, and the episodes of the score.
TASKS = {
    "tictactoe": ("", 0, 4000),
    "connect-four": ("", 0, 1000),
    "spread": ("", 0, 200),
    "spread-sb3": ("", 0, 200),
    "foraging": ("episode/team_return", 0.85, 400),
}


def ours(name: str, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    figure, mark, episodes = TASKS[name]
    run = arguments.out / f"{name}-{seed}"
    result = actorlearner.train(
        name,
        seed=seed,
        run_dir=run,
        quiet=True,
        report_steps=20_000,
        callbacks=lambda row: arguments.whole or row.get(figure, -np.inf) < mark,
    )
    words = ["eval", str(run), "--episodes", str(episodes), "--envs", "32", "--json"]
    words += ["--stochastic"] if name == "foraging" else []  # agents that see little get stuck on their best actions
    score = json.loads(subprocess.run([*ACTORLEARNER, *words], check=True, stdout=subprocess.PIPE).stdout)
    figures = {key: score[key] for key in ("mean_return", "win_rate", "loss_rate") if key in score}
    figures |= {"team_return": 2 * score["mean_return"]} if name == "foraging" else {}
    rows = [json.loads(line) for line in (run / "metrics.jsonl").open()]
    ratings = [round(row["league/rating"]) for row in rows if "league/rating" in row]
    figures |= {"rating by quarter": [ratings[len(ratings) * n // 4 - 1] for n in range(1, 5)]} if ratings else {}
    return {"steps": result.env_steps, **figures}


def sb3(seed: int) -> dict[str, Any]:
    """Has the learning rate and minibatch of PettingZoo's own tutorial, and rollouts that suit so few steps."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor

    class Shared(VecEnv):
        """Makes each agent of eight games one env."""

        def __init__(self, first_seed: int) -> None:
            self.games = [imports.load(preset["env"], "env")() for _ in range(8)]
            self.agents, self.first_seed = self.games[0].possible_agents, first_seed
            spaces = self.games[0].observation_space(self.agents[0]), self.games[0].action_space(self.agents[0])
            super().__init__(8 * len(self.agents), *spaces)

        def reset(self) -> np.ndarray:
            seen = [game.reset(seed=self.first_seed + number)[0] for number, game in enumerate(self.games)]
            return np.array([each[agent] for each in seen for agent in self.agents])

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions.reshape(8, -1)

        def step_wait(self) -> Any:
            rows = []
            for game, actions in zip(self.games, self.actions, strict=True):
                seen, rewards, *_ = game.step(dict(zip(self.agents, actions, strict=True)))
                after = game.reset()[0] if (over := not game.agents) else seen
                for agent in self.agents:
                    info = {"terminal_observation": seen[agent], "TimeLimit.truncated": True} if over else {}
                    rows.append((after[agent], rewards[agent], over, info))
            *arrays, infos = zip(*rows, strict=True)
            return *map(np.array, arrays), list(infos)

        def get_attr(self, *args: Any, **kwargs: Any) -> list:
            return [None] * self.num_envs

        set_attr = env_method = env_is_wrapped = get_attr

        def close(self) -> None:
            pass

    torch.set_num_threads(1)
    preset = loading.gather("spread", {})
    model = PPO("MlpPolicy", Shared(8 * seed), 1e-3, n_steps=128, batch_size=256, gamma=preset["gamma"], seed=seed)
    model.learn(preset["steps"])
    mean = evaluate_policy(model, VecMonitor(Shared(10**6)), 3 * TASKS["spread-sb3"][2])[0]
    return {"steps": model.num_timesteps, "mean_return": float(mean)}


def score(name: str, seed: int, arguments: argparse.Namespace) -> None:
    figures = sb3(seed) if name == "spread-sb3" else ours(name, seed, arguments)
    print(json.dumps({"task": name, "seed": seed, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS), help=f"Any of: {', '.join(TASKS)}.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once.")
    parser.add_argument("--whole", action="store_true", help="Train for all of each preset's steps.")
    parser.add_argument("--out", type=Path, default=Path("runs/games"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - TASKS.keys():
        sys.exit(f"unknown task {', '.join(unknown)}")
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in [pool.submit(score, name, seed, arguments) for name in arguments.names for seed in arguments.seeds]:
            job.result()


if __name__ == "__main__":
    main()
