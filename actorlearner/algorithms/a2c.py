"""Implements A2C, the synchronous form of Mnih et al. 2016."""

from typing import Any

from actorlearner.algorithms.base import Task, shared_defaults
from actorlearner.algorithms.impala import IMPALA


class A2C(IMPALA):
    """Follows IMPALA's gradient. Its defaults take away the lag, and with it the need for V-trace."""

    @classmethod
    def default_options(cls, task: Task) -> dict[str, Any]:
        flat = {"lag": 0, "advantages": "gae", "lam": 1.0, "envs_per_actor": 32, "rollout_length": 8}
        return shared_defaults(task, flat | {"max_grad_norm": 0.5, "separate_critic": True}, continuous={"lr": 1e-3})
