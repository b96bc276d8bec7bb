"""Implements A2C, the synchronous form of Mnih et al. 2016."""

from actorlearner.algorithms.actor_critic import ENTROPY_TARGET
from actorlearner.algorithms.impala import IMPALA
from actorlearner.algorithms.task import Task, for_few_updates, shared_defaults


class A2C(IMPALA):
    """Follows IMPALA's gradient. Its defaults take away the lag, and with it the need for V-trace."""

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        flat = {"lag": 0, "advantages": "gae", "lam": 1.0, **task.batch((8, 32), (8, 8))}
        flat |= {"max_grad_norm": 0.5, "separate_critic": True, "entropy_target": ENTROPY_TARGET}
        return shared_defaults(task, flat, continuous={"lr": 1e-3}) | for_few_updates(task)
