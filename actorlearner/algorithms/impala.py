"""Implements IMPALA (Espeholt et al. 2018), in which V-trace makes up for the actors' lag."""

from collections.abc import Iterator
from types import SimpleNamespace

from torch import Tensor

from actorlearner.algorithms.actor_critic import ActorCritic
from actorlearner.algorithms.base import own_methods
from actorlearner.algorithms.task import Task, for_few_updates


class IMPALA(ActorCritic):
    """Takes one step of the policy gradient on each batch."""

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        # Adam must forget the large first gradients within a few hundred steps, and not scale up a solved task's noise.
        flat = not (task.images or task.screens or task.continuous)
        adam = {"adam_beta2": 0.99, "optimiser_eps": task.rate(1e-5, 3e-4)} if flat else {}
        return super().default_options(task) | adam | {"lam": task.rate(0.9, 0.95)} | for_few_updates(task)

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if own_methods(cls, IMPALA):  # a subclass may take more steps
            return
        if options.minibatch_size:
            yield f"{cls.__name__.lower()} takes one gradient step a batch: --minibatch-size needs appo or ppo."
        if options.rank_data == "shared":
            yield "--rank-data shared has each rank sample minibatches: use --algo ppo or appo, or --rank-data split."

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return -log_prob * advantages
