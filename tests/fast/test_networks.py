"""Each path that leaves torch gives the plain one's outputs and gradients."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner.algorithms import IMPALA
from actorlearner.data.spaces.actions import Actions
from actorlearner.fast.acting import runner_for
from actorlearner.fast.modules import accelerate_policy
from actorlearner.fast.optimiser import FunctionalRule
from actorlearner.policy.heads import EpsilonGreedy, Head
from tests.fast.test_screens import Dot
from tests.parts import plan_for, rollouts_of, tensors, trainer_for, update
from tests.policy.test_agreement import FLAT, SHAPES, prepared


def accelerated(policy):
    accelerate_policy(copy := deepcopy(policy))
    return copy


def test_bootstraps_from_the_same_pass_equal_those_from_a_second():
    plan, policy = prepared(SHAPES["mlp"])
    batch = tensors(rollouts_of(plan, policy)[0])
    outputs = accelerated(policy).unroll(batch)
    torch.testing.assert_close(outputs.features, policy.unroll(batch).features)
    assert len(outputs.bootstrap_values) == 4 + len(batch.final_index) > 4
    torch.testing.assert_close(policy.next_values(batch, outputs), policy.next_values(batch, policy.unroll(batch)))


@pytest.mark.parametrize(
    "options", [{"env": FLAT}, {"env": Dot, "algo": "dqn", "replay_size": 2000, "replay_start": 1}]
)
@pytest.mark.parametrize("fast", [True, False])
def test_no_fast_leaves_nothing_but_plain_torch(options, fast):
    plan = plan_for(**options, fast=fast)
    trainer = trainer_for(plan)
    parts = [
        trainer.policy.forward_pass,
        trainer.optimiser.rule,
        runner_for(trainer.policy, plan.config.compute, np.zeros(4), 0, False),
    ]
    assert [type(part).__module__.startswith("actorlearner.fast") for part in parts] == [fast] * 3
    assert isinstance(trainer.optimiser.rule, FunctionalRule) == fast
    assert ("plain torch" in trainer.path) != fast
    networks = trainer.policy, getattr(trainer.algorithm, "target", trainer.policy)
    assert not any(
        type(part).__module__.startswith("actorlearner.fast") for each in networks for part in each.modules()
    )


class Hooked(IMPALA):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.rows = []
        for layer in policy.network.towers.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Tanh):
                layer.register_forward_hook(lambda layer, inputs, output: self.rows.append(len(output)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_forward_hooks_fire_at_any_batch_size(precision):
    plan = plan_for(
        env=FLAT, algo=Hooked, envs_per_actor=64, separate_critic=False, activation="tanh", precision=precision
    )
    update(trainer := trainer_for(plan), rollouts_of(plan)[0])
    assert trainer.algorithm.rows.count(512) == 4


def test_sampled_statistics_weigh_late_batches_like_early_ones():
    (normalised,) = trainer_for(plan_for(env="CartPole-v1")).policy.inputs
    for value in [0.0] * 20 + [1.0] * 20:
        normalised.observe(np.full((16, 128, 4), value, np.float32), np.ones((16, 128), bool), lambda sums: sums)
    np.testing.assert_allclose([normalised.mean, normalised.scale], [[0.5] * 4, [2.0] * 4], rtol=1e-5)


class Curvature(IMPALA):
    def update(self, batch, progress):
        parameters = self.optimiser.parameters
        first = torch.autograd.grad(self.policy.unroll(batch).values.square().sum(), parameters, create_graph=True)
        return {"curvature": torch.autograd.grad(first[0].square().sum(), parameters[0])[0].norm()}


class Penalised(IMPALA):
    def policy_loss(self, log_prob, behaviour_log_prob, advantages, progress):
        slope = torch.autograd.grad(log_prob.mean(), self.optimiser.parameters[0], create_graph=True)[0]
        return slope.square().sum() - log_prob * advantages


def test_a_users_own_loss_may_differentiate_twice():
    plan = plan_for(env=FLAT, algo=Penalised)
    assert update(trainer_for(plan), rollouts_of(plan)[0])["learner/gradient_norm"] > 0


def test_a_users_own_update_may_differentiate_twice():
    plan = plan_for(env=FLAT, algo=Curvature, separate_critic=False, activation="tanh")
    assert update(trainer_for(plan), rollouts_of(plan)[0])["curvature"] > 0


@pytest.mark.parametrize(("epsilon", "expected"), [(None, [0.2, 0, 0.3, 0.5]), (0.3, [0.1, 0, 0.1, 0.8])])
def test_the_plain_draws_follow_their_probabilities(epsilon, expected):
    head = (EpsilonGreedy if epsilon else Head)(Actions(gym.spaces.Discrete(4)), 0.0)
    outputs = torch.tensor([[0.2], [9], [0.3], [0.5]]).log().repeat(1, 50_000)
    mask = torch.tensor([True, False, True, True]).repeat(50_000, 1)
    actions = head.sample(outputs, mask, torch.tensor(epsilon or 0), torch.Generator().manual_seed(0))["discrete"][:, 0]
    assert np.bincount(actions) / len(actions) == pytest.approx(expected, abs=0.01)
    assert 1 not in actions
