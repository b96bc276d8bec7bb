"""Each actor-critic learns a continuous action on its defaults, whatever the action's bounds are."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner import evaluate
from tests.parts import plan_for, rollouts_of, trainer_for, update


class Pushing(gym.vector.VectorEnv):
    """Pays 1 for a force of 2 more than the observation. With bounds, those stand for the forces 0 and 4."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, low, high, num_envs):
        self.num_envs = num_envs
        self.single_action_space = gym.spaces.Box(low, high, (1,))
        self.zero, self.unit = (low, (high - low) / 4) if np.isfinite(low) else (0, 1)

    def reset(self, *, seed=None, options=None):
        self.rng, self.steps = np.random.default_rng(seed), 0
        return self.observe(), {}

    def observe(self):
        self.wanted = self.rng.uniform(-1, 1, (self.num_envs, 1)).astype(np.float32)
        return self.wanted

    def step(self, actions):
        rewards = 1 - abs((actions - self.zero) / self.unit - 2 - self.wanted)[:, 0]
        self.steps += 1
        ended = np.full(self.num_envs, self.steps % 10 == 0)
        return self.observe(), rewards, ended, ended & False, {}


@pytest.mark.parametrize("algo", ["impala", "appo", "a2c"])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (1e6, 2e6)])
def test_the_defaults_find_the_force(train, algo, bounds):
    env = partial(Pushing, *bounds)
    assert evaluate(train(env=env, algo=algo, steps=50_000), env=env).mean_return > 8


@pytest.mark.parametrize("algo", ["impala", "appo", "a2c", "ppo"])
def test_the_defaults_hold_up_the_noise_where_the_rewards_say_nothing(algo):
    """Or in a long run it would shrink until the policy could not explore."""
    trainer = trainer_for(plan := plan_for(env="Pendulum-v1", algo=algo, advantage_floor=0, value_coef=0))
    before = trainer.policy.head.log_std.item()
    with torch.no_grad():
        for parameter in trainer.policy.network.parameters():
            parameter.zero_()
    (rollout,) = rollouts_of(plan, trainer.policy)
    rollout.reward[:] = 0
    update(trainer, rollout)
    assert trainer.policy.head.log_std.item() > before
