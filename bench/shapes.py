"""Times a gradient step and a step of acting, natively and in plain torch, over widths, batch sizes and heads.

It looks for cliffs: each row changes one thing of the first. Figures are the least CPU time of one core in a few tries.
"""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
import measure  # noqa: F401  (for what it unsets, before NumPy starts)
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from actorlearner.actor.inference.local import collector_for
from actorlearner.algorithms.group import Group
from actorlearner.config import loading
from actorlearner.envs.identity import ActorIdentity
from actorlearner.fast.acting import runner_for
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.resolve import resolve
from actorlearner.learner.trainer import Trainer
from actorlearner.processes import hardware

FIRST = {"observations": Box(-1, 1, (17,)), "actions": Discrete(4), "hidden": (64, 64), "minibatch_size": 256}
CHANGES: dict[str, list[Any]] = {
    "hidden": [(16,), (63, 63), (65, 65), (100, 100), (128, 128), (256, 256), (400, 300), (512, 512), (1024, 1024)],
    "minibatch_size": [8, 32, 64, 65, 100, 1024],
    "observations": [Box(-1, 1, (3,)), Box(-1, 1, (376,)), Discrete(500)],
    "actions": [Discrete(500), MultiDiscrete([3] * 20), Box(-1, 1, (1,)), Box(-1, 1, (38,))],
    "activation": ["relu", "gelu", "silu"],
    "envs_per_actor": [1, 256],
}
SECONDS = 0.15  # for each figure, or three tries


class Constant(gym.Env):
    def __init__(self, observations: gym.Space, actions: gym.Space) -> None:
        self.observation_space = observations
        self.action_space = actions
        self._observation = observations.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._observation, {}

    def step(self, action: Any) -> Any:
        return self._observation, 1.0, False, False, {}


def least_microseconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return 1e6 * min(times)


def plan_for(settings: dict[str, Any], native: bool) -> Plan:
    options = {"algo": "ppo", "envs_per_actor": 16, "actors": 0, "threads": 1, "device": "cpu", "precision": "fp32"}
    options |= settings | {"fast": native, "orthogonal_init": False, "epochs": 4}
    options["rollout_length"] = max(1, round(2 * options["minibatch_size"] / options["envs_per_actor"] - 0.49))
    options["env"] = partial(Constant, options.pop("observations"), options.pop("actions"))
    return Plan(*resolve(loading.gather(None, options), "train"), "train")


def row(settings: dict[str, Any]) -> str:
    steps, acts, rollout = [], [], None
    for plan in (plan_for(settings, native) for native in (True, False)):
        trainer = Trainer(plan.config, first_policy(plan), torch.device("cpu"), Group())
        with closing(collector_for(trainer.policy, plan.config, ActorIdentity())) as collector:
            rollout = rollout or collector.collect(0)
        runner = runner_for(trainer.policy, plan.config.compute, np.zeros(len(rollout.slots)), 0, False)
        runner.refresh()
        obs = {key: x[0] for key, x in rollout.obs.items()}
        acts.append(least_microseconds(partial(runner.choose, obs, runner.blank(len(rollout.slots)).core, None)))
        trainer.update(rollout, 0.0)
        count = trainer.gradient_steps
        steps.append(least_microseconds(partial(trainer.update, rollout, 0.0)) / count)
    return " | ".join(f"{native:,.0f} | {plain / native:.1f}x" for native, plain in (steps, acts))


def main() -> None:
    print("| PPO with a separate critic | Gradient step, µs | Beside torch | Acting, µs | Beside torch |")
    print("|---|---|---|---|---|")
    with hardware.computing(1):
        print(f"| {', '.join(f'{name} {value}' for name, value in FIRST.items())} | {row(FIRST)} |")
        for name, values in CHANGES.items():
            for value in values:
                print(f"| {name} {value} | {row(FIRST | {name: value})} |", flush=True)


if __name__ == "__main__":
    main()
