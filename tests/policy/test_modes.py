"""Layers that depend on the training mode work alike in actors and in the learner."""

from functools import partial

import pytest
import torch
from torch import nn

from tests import toys
from tests.parts import plan_for, rollouts_of, stir, tensors, trainer_for


class Moody(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.norm = nn.BatchNorm1d(space.shape[0])
        self.rnn = nn.GRU(space.shape[0], 8, 2, dropout=0.5)
        self.layers = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Dropout(0.5))

    def forward(self, x):
        return nn.functional.dropout(self.layers(self.rnn(self.norm(x)[None])[0][0]), 0.5, self.training)


@pytest.mark.parametrize("algo", ["impala", "ppo"])
def test_log_probabilities_agree_while_the_statistics_follow_the_data(algo):
    env = partial(toys.Sampled, toys.box(3, low=4, high=6))
    plan = plan_for(env=env, algo=algo, encoder=Moody, normalise_observations=False)
    trainer = trainer_for(plan)
    policy = stir(trainer.policy)
    for _ in range(30):
        (rollout,) = rollouts_of(plan, policy.eval())
        found = policy.train().unroll(tensors(rollout)).log_prob
        torch.testing.assert_close(found, torch.tensor(rollout.log_prob), atol=1e-5, rtol=0)
        trainer.update(rollout, 0)
    norm = next(part for part in policy.modules() if isinstance(part, nn.BatchNorm1d))
    assert norm.num_batches_tracked == 30
    assert norm.running_mean.tolist() == pytest.approx([5] * 3, abs=0.5)
