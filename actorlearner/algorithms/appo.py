"""Implements APPO, the asynchronous form of PPO."""

from typing import Any

from actorlearner.algorithms.base import Task, shared_defaults
from actorlearner.algorithms.ppo import PPO


class APPO(PPO):
    """Makes PPO's update. Its defaults let the actors run ahead, and V-trace makes up for that."""

    @classmethod
    def default_options(cls, task: Task) -> dict[str, Any]:
        flat = {"epochs": 2, "minibatch_size": 512, "lr": 1e-3, "rollout_length": 32, "envs_per_actor": 32}
        if task.continuous and not task.images:
            flat |= {"epochs": 4, "minibatch_size": 256, "separate_critic": True}
        return shared_defaults(task, flat, screens={"rollout_length": 32, "epochs": 1, "minibatch_size": 256})
