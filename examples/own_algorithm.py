"""Your own algorithm: advantage-weighted regression (Peng et al. 2019), without its replay.

python examples/own_algorithm.py
actorlearner train cartpole --algo examples/own_algorithm.py:AWR --algo-kwargs temperature=0.5
"""

from torch import Tensor

from actorlearner.algorithms import ActorCritic


class AWR(ActorCritic):
    """Imitates its own actions, each weighted by the exponential of its advantage.

    ActorCritic brings the targets, the value and entropy terms and the gradient step. For a new kind of
    update, subclass Algorithm and write `update`.
    """

    defaults = "impala"  # whose default options it takes

    def __init__(self, policy, optimiser, config, temperature: float = 1.0) -> None:
        super().__init__(policy, optimiser, config)
        self.temperature = temperature

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        """The loss of each step; all tensors are [T, B]."""
        weights = (advantages / self.temperature).exp().clamp(max=20)
        return -(weights - 1) * log_prob

    def update(self, batch, progress: float):
        """What it returns goes to TensorBoard and metrics.jsonl."""
        return super().update(batch, progress) | {"awr/temperature": self.temperature}


if __name__ == "__main__":
    import actorlearner

    result = actorlearner.train("cartpole", algo=AWR, algo_kwargs={"temperature": 2.0}, stop_at_return=200)
    print(f"stopped by its {result.stop_reason} after {result.env_steps:,} steps")
