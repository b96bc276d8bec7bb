"""Implements IMPALA (Espeholt et al. 2018), in which V-trace makes up for the actors' lag."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from actorlearner.algorithms.actor_critic import ActorCritic
from actorlearner.algorithms.declarations import ActorCriticLoss
from actorlearner.algorithms.task import Task


def for_few_updates(task: Task) -> dict[str, Any]:
    """Returns bolder defaults for a budget that allows only some thousands of gradient steps."""
    if task.largeness == 1 or task.images:
        return {}
    bold = {"activation": "relu", "adam_beta2": 0.99, "lr": task.rate(3e-3, 1e-3 if task.continuous else 2e-3)}
    return bold | {"advantage_floor": round(0.2 * task.largeness, 2)}


class IMPALA(ActorCritic):
    @classmethod
    def default_options(cls, task: Task) -> dict[str, Any]:
        # Adam must forget the large first gradients within a few hundred steps, and not scale up a solved task's noise.
        flat = not (task.images or task.screens or task.continuous)
        adam = {"adam_beta2": 0.99, "optimiser_eps": task.rate(1e-5, 3e-4)} if flat else {}
        return super().default_options(task) | adam | {"lam": task.rate(0.9, 0.95)} | for_few_updates(task)

    @classmethod
    def check_options(cls, options: Any, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if not cls.is_built_in():  # a subclass may take more steps
            return
        if options.epochs > 1 or options.minibatch_size or options.random_shift:
            yield (
                f"{cls.__name__.lower()} takes one gradient step a batch: "
                "--epochs, --minibatch-size and --random-shift need appo or ppo."
            )
        if options.rank_data == "shared":
            yield "--rank-data shared has each rank sample minibatches: use --algo ppo or appo, or --rank-data split."

    def declared_loss(self, progress: float) -> ActorCriticLoss:
        """Has the native kernels run in place of `update`. To change the maths, subclass it or use --no-fast."""
        return self.shared_loss(progress)

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return -log_prob * advantages
