"""A policy as an object: its values, its probabilities, and the log-probabilities that cloning needs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from actorlearner import UsageError
from actorlearner.algorithms import PPO
from tests.commands import ROOT
from tests.fast.cases import env_with
from tests.parts import stir

X = np.random.default_rng(0).standard_normal((6, 3)).astype(np.float32)


class Salary(gym.Env):
    """Pays 50 at each step for ever, and 10 less for the action 0."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 40.0 + 10 * action, False, False, {}


def make(actions=None, logits=0, **options):
    env = env_with(actions=actions or spaces.Discrete(3), logits=logits)
    torch.manual_seed(0)
    return stir(actorlearner.make_policy(**{"env": env, "hidden": [8], "algo": "ppo"} | options))


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "ppo", "reward_scale": 0.3, "lr": 0.01},
        {"algo": "dqn", "replay_start": 100, "n_step": 1, "target_period": 20, "lr": 0.01},
        {"algo": "dqn", "replay_start": 100, "n_step": 1, "target_period": 20, "lr": 0.04, "duelling": False},
    ],
)
def test_values_are_in_the_units_of_the_env(train, options):
    copies = []
    small = {"env": Salary, "gamma": 0.5, "hidden": [8], "steps": 12_000, "envs_per_actor": 8, "rollout_length": 16}
    policy = actorlearner.load_policy(train(**small | options, callbacks=lambda report, run: copies.append(run.policy)))
    assert policy.value([0.0]) == pytest.approx(100, rel=0.05)
    assert policy.value([[0.0], [0.0]]) == pytest.approx([copies[-1].value([0.0])] * 2)


def test_the_policies_of_format_1_have_values():
    for path in (ROOT / "tests/fixtures/format-1").glob("*/checkpoints"):
        policy = actorlearner.load_policy(path.parent)
        assert np.isfinite(policy.value(policy.observation_space.sample(), action_masks=_all_legal(policy)))
        assert policy.duelling == (policy.record.options["algo"] == "dqn" and policy.record.options["duelling"])


def _all_legal(policy):
    return np.ones(policy.spaces.actions.logits) if policy.spaces.mask else None


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_probabilities_are_those_of_sampling_and_zero_where_masked(algo):
    policy, mask = make(spaces.MultiDiscrete([2, 3]), 5, algo=algo), np.array([1, 1, 1, 0, 1], np.int8)
    policy.epsilon.fill_(0.3 * (algo == "dqn"))
    probabilities = policy.action_probabilities({"x": X[0], "action_mask": mask})
    many = {"x": X[:1].repeat(8000, 0), "action_mask": mask[None].repeat(8000, 0)}
    drawn = policy.predict(many, deterministic=False)[0]
    assert probabilities == pytest.approx(np.bincount((drawn + np.array([0, 2])).ravel()) / 8000, abs=0.02)
    assert probabilities[3] == 0
    with pytest.raises(UsageError, match="the mask forbids the action in row 0"):
        policy.log_prob({"x": X[0], "action_mask": mask}, [0, 1])


def test_log_prob_takes_the_actions_of_the_env():
    policy, actions = make(spaces.Discrete(3, start=5)), np.array([5, 6, 7, 7, 6, 5])
    wanted = policy.action_probabilities({"x": X})[np.arange(6), actions - 5]
    assert policy.log_prob({"x": X}, actions).exp().tolist() == pytest.approx(wanted, rel=1e-4)
    assert policy.log_prob({"x": X[0]}, 5).shape == ()
    for wrong, message in [(actions - 5, "outside its space"), (actions[:2], "a row for each observation")]:
        with pytest.raises(UsageError, match=message):
            policy.log_prob({"x": X}, wrong)


@pytest.mark.parametrize(("algo", "low", "high"), [("ppo", -200, 260), ("sac", 10, 50)])
def test_a_density_sums_to_one_in_the_units_of_the_env(algo, low, high):
    policy, grid = make(spaces.Box(10, 50, (1,)), algo=algo), np.linspace(low, high, 4002)[1:-1]
    density = policy.log_prob({"x": np.zeros((4000, 3))}, grid[:, None]).exp()
    assert density.sum().item() * (grid[1] - grid[0]) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("options", [{"core": "lstm", "core_size": 4}, {"transforms": ["stack=3"]}])
def test_log_prob_of_a_policy_with_memory_follows_the_episodes(options):
    policy, starts, state, wanted = make(**options), [1, 0, 0, 1, 0, 0], None, []
    for x, start in zip(X, starts, strict=True):
        wanted.append(policy.action_probabilities({"x": x}, state, start)[1])
        state = policy.predict({"x": x}, state, start)[1]
    assert policy.log_prob({"x": X}, [1] * 6, starts).exp().tolist() == pytest.approx(wanted, rel=1e-4)
    with pytest.raises(UsageError, match="needs episode_start"):
        policy.log_prob({"x": X}, [1] * 6)


def test_only_a_backward_pass_moves_the_normalisers():
    policy = make()
    loss = -policy.log_prob({"x": X + 20}, [0] * 6).mean()
    assert not policy.inputs[0].mean.any()
    loss.backward()
    assert policy.inputs[0].mean.tolist() == pytest.approx(X.mean(0) + 20)


def test_log_prob_in_a_loss_leaves_the_normalisers_of_a_run_alone(train):
    class Imitating(PPO):
        def extra_losses(self, batch, outputs):
            return {"imitation": 0 * self.policy.log_prob(np.full((100, 1), 2.0), [0] * 100).mean()}

    result = train(env=Salary, algo=Imitating, steps=64, envs_per_actor=4, rollout_length=8)
    normaliser = actorlearner.load_policy(result).inputs[0]
    assert (normaliser.moments.count, normaliser.mean.item()) == (result.env_steps, 0)


def test_the_value_needs_the_keys_of_the_critic():
    box = spaces.Box(-9, 9, (3,))
    policy = make(env=env_with({"x": box, "secret": box}), critic_only=["secret"])
    assert policy.value({"x": X[0], "secret": X[1]}) != policy.value({"x": X[0], "secret": X[2]})
    with pytest.raises(UsageError, match=r"value: .*secret.* is missing"):
        policy.value({"x": X[0]})
