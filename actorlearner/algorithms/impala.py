"""Implements IMPALA (Espeholt et al. 2018), in which V-trace makes up for the actors' lag."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from actorlearner.algorithms.actor_critic import ActorCritic
from actorlearner.algorithms.declarations import ActorCriticLoss
from actorlearner.algorithms.task import Task


class IMPALA(ActorCritic):
    @classmethod
    def default_options(cls, task: Task) -> dict[str, Any]:
        # Adam must forget the large first gradients within a few hundred steps, and not scale up a solved task's noise.
        flat = not (task.images or task.screens or task.continuous)
        return super().default_options(task) | ({"adam_beta2": 0.99, "optimiser_eps": 3e-4} if flat else {})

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
