"""Scaling rewards and advantages changes how fast a policy learns, and never what it learns."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from actorlearner import load_policy
from actorlearner.algorithms.dqn import q_loss
from actorlearner.data.moments import Moments, spread_of
from tests import toys
from tests.parts import plan_for, rollouts_of, stir, trainer_for, update


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("algo", ["impala", "ppo"])
def test_the_floor_shrinks_the_entropy_bonus_as_much_as_the_advantages(algo, fast):
    """So the policy's gradient keeps its direction. A bonus at full weight would turn it."""
    options = {"env": "CartPole-v1", "algo": algo, "fast": fast, "epochs": 1, "max_grad_norm": None}
    options |= {"value_coef": 0, "entropy_coef": 0.5}
    gradients = []
    for floor in (0, 100):
        trainer = trainer_for(plan := plan_for(advantage_floor=floor, **options))
        torch.manual_seed(0)
        update(trainer, rollouts_of(plan, stir(trainer.policy))[0])
        gradients.append(
            torch.cat([each["exp_avg"].flatten() for each in trainer.optimiser.rule.state_dict().values()])
        )
    free, floored = gradients
    assert floored.norm() < free.norm() / 50
    torch.testing.assert_close(floored / floored.norm(), free / free.norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("memory", "sign"), [(100, -1), (0, 1)])
def test_a_penalty_in_one_batch_of_ten_outweighs_small_gains_in_all(memory, sign):
    """Half of each batch gains 1, for 320 in ten batches, and one of those steps loses 1,000."""
    algorithm = trainer_for(plan_for(env=toys.Toy, advantage_memory=memory, advantage_floor=0)).algorithm
    risky, weights, pull = torch.arange(64) < 32, torch.full((64,), 1 / 64), 0.0
    for number in range(100):
        advantages = risky.float()
        advantages[0] -= 1000 * (number % 10 == 0)
        pull += algorithm.standardised(advantages, advantages, weights)[risky].sum().item()
    assert np.sign(pull) == sign


def test_the_running_variance_is_saved_and_outlives_a_batch_that_is_not_finite():
    plan = plan_for(env=toys.Toy, advantage_floor=0)
    first, second = trainer_for(plan).algorithm, trainer_for(plan).algorithm
    signs, weights = torch.tensor([1.0, -1.0]), torch.full((2,), 0.5)
    for size in (7, torch.nan):
        first.standardised(size * signs, signs, weights)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.standardised(signs, signs, weights), signs / ((98 + 2) / 2) ** 0.5)


def test_normalising_keeps_the_ratio_of_a_rare_reward_to_the_others():
    plan = plan_for(env=partial(toys.Toy, 1), envs_per_actor=32, rollout_length=32)
    (rollout,) = rollouts_of(plan)
    reward = np.ones_like(rollout.reward)
    reward[0, 0] = -5000
    scaled = trainer_for(plan).feed.batch(replace(rollout, reward=reward), 0.0).reward
    assert scaled[0, 0] / scaled[0, 1] == pytest.approx(-5000)


def test_the_returns_that_normalise_rewards_are_discounted_by_durations():
    class Slow(toys.Toy):
        def info(self):
            return {"minutes": 3}

    plan = plan_for(env=partial(Slow, 2), duration_key="minutes", gamma=0.5, normalise_rewards=True)
    feed = trainer_for(plan).feed
    scaled = feed.batch(rollouts_of(plan)[0], 0.0).reward
    returns = Moments(1)
    returns.add(np.array([[1], [1 + 0.5**3]] * 16), lambda sums: sums)
    np.testing.assert_allclose(scaled, 1 / spread_of(returns), rtol=1e-4)


def test_the_q_loss_is_least_at_the_mean_of_skewed_targets():
    targets = torch.tensor([2.0] * 99 + [-298.0])
    value = torch.tensor(-1.0, requires_grad=True)
    q_loss(value.expand(100), targets, None).sum().backward()
    assert value.grad == 0


class Gamble(toys.Toy):
    """Action 1 pays 1, but costs 3,000 once in 300 times."""

    def reward(self, action):
        return action * (-3000.0 if self.np_random.random() < 1 / 300 else 1.0)


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_defaults_avoid_a_rare_large_penalty(train, algo):
    result = train(env=partial(Gamble, 1), algo=algo, steps=20_000, hidden=[16])
    assert load_policy(result).predict(np.ones(1, np.float32))[0] == 0
