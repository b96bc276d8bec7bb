"""An auxiliary loss: PPO whose features must also predict each step's reward.

actorlearner train acrobot --algo examples/auxiliary_loss.py:PredictsRewards --prediction-weight 0.5
"""

from torch import nn

from actorlearner.algorithms import PPO, option


class PredictsRewards(PPO):
    class Options(PPO.Options):
        prediction_weight: float = option(1.0, "Weight of the reward prediction's error.", least=0)

    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.predictor = nn.Linear(policy.num_features, 1)

    def extra_losses(self, batch, outputs):
        guess = self.predictor(outputs.features)[..., 0]
        error = (guess - batch.reward).square() * batch.valid
        return {"reward": self.config.prediction_weight * error.mean()}
