"""IMPALA (Espeholt et al. 2018): the policy gradient, with V-trace making up for the actors' lag."""

from torch import Tensor

from actorlearner.algorithms.base import ActorCritic


class IMPALA(ActorCritic):
    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return -log_prob * advantages
