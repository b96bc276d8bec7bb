"""Native acting draws from the policy's own distribution, and scores its draws as the learner does."""

import numpy as np
import pytest
import torch

from actorlearner.config.schema import ComputeConfig
from actorlearner.data.spaces.observations import MASK
from actorlearner.fast.acting import runner_for
from tests.fast.cases import (
    CONTINUOUS,
    DISCRETE,
    env_with,
    policy_for,
    random_observations,
    random_options,
    random_rollout,
    trainer_for,
)
from tests.fast.networks import network_options
from tests.parts import choose


def act(policy, obs, deterministic=False, seed=0):
    """Returns one step's actions and their log-probabilities."""
    return choose(policy, obs, deterministic, seed)[:2]


def tensors(arrays):
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


@torch.no_grad()
def outputs_of(policy, obs):
    return policy(tensors(obs), torch.zeros(len(obs["x"]), policy.state_size)).outputs


def repeated(obs, count):
    return {key: array.repeat(count, 0) for key, array in obs.items()}


@pytest.mark.parametrize("seed", range(18))
def test_best_actions_and_log_probabilities_are_those_of_plain_torch(kernels, seed):
    options = random_options(seed) | ({"core": "gru", "core_size": 4, "core_layers": 9} if seed >= 14 else {})
    rng, policy = np.random.default_rng(seed), trainer_for(options, fast=False).policy
    policy.observe(random_rollout(policy, 4, 8, rng), lambda local: local)
    obs = random_observations(policy, ([1, 9, 64, 75][seed % 4],), rng)
    if obs["x"].dtype.kind == "f" and options["normalise_observations"]:
        obs["x"][0, :2] = 1e4, -1e4  # beyond the normaliser's limit
    outputs, mask = outputs_of(policy, obs), tensors(obs).get(MASK)
    for name, best in act(policy, obs, deterministic=True)[0].items():
        np.testing.assert_allclose(best, policy.head.mode(outputs, mask)[name], rtol=1e-4, atol=1e-4)
    actions, log_prob = act(policy, obs)
    expected = policy.head.score(outputs, tensors(actions), mask)[0].detach()
    np.testing.assert_allclose(log_prob, expected, rtol=1e-4, atol=5e-4)
    assert log_prob.min() > -1e6, "an illegal action was drawn"
    assert kernels.calls == ["Draw" if seed >= 14 else "Act"] * 2


@pytest.mark.parametrize("seed", range(14, 42))
def test_any_built_in_network_takes_the_steps_of_plain_torch(kernels, seed):
    rng, policy = np.random.default_rng(seed), policy_for(network_options(seed))
    policy.observe(random_rollout(policy, 4, 8, rng), lambda local: local)
    slots = [1, 9, 75][seed // 3 % 3]
    runner = runner_for(policy, ComputeConfig(), np.zeros(slots), 0, False)
    runner.refresh()
    state = runner.blank(slots).core
    for keys in (policy.input_of, [leaf.key for leaf in policy.leaves if not leaf.critic_only]):
        obs = {key: array for key, array in random_observations(policy, (slots,), rng).items() if key in keys}
        actions, log_prob, after = runner.choose(obs, state, None)
        with torch.no_grad():
            expected = policy(tensors(obs), state)
            scores = policy.head.score(expected.outputs, tensors(actions), None)[0]
        np.testing.assert_allclose(log_prob, scores, rtol=1e-4, atol=5e-4)
        np.testing.assert_allclose(after, expected.state, atol=2e-5)
        state = after
    assert kernels.calls == ["Act"] * 2


def test_draws_follow_the_distribution_and_are_independent(kernels):
    policy, count = trainer_for({"env": env_with(actions=CONTINUOUS[2], logits=3)}, fast=False).policy, 20_000
    obs = {"x": np.float32([[0.1, -0.2, 0.1]]), MASK: np.array([[True, False, True]])}
    outputs, (actions, _) = outputs_of(policy, obs)[:, 0], act(policy, repeated(obs, count))
    first = float(outputs[[0, 2]].softmax(0)[0])
    assert np.bincount(actions["discrete"][:, 0]) / count == pytest.approx([first, 0, 1 - first], abs=0.015)
    noise = (actions["continuous"] - outputs[3:].numpy()) / policy.head.log_std.exp().detach().numpy()
    assert np.quantile(noise, [0.0228, 0.1587, 0.5, 0.8413, 0.9772]) == pytest.approx([-2, -1, 0, 1, 2], abs=0.05)
    columns = np.column_stack([noise, actions["discrete"]])
    assert np.corrcoef(np.hstack([columns[::2], columns[1::2]]).T) == pytest.approx(np.eye(6), abs=0.04)
    again, other = (act(policy, repeated(obs, count), seed=seed)[0]["continuous"] for seed in (0, 1))
    assert np.array_equal(again, actions["continuous"]) and not np.array_equal(other, again)


def test_exploration_is_uniform_among_the_legal_actions(kernels):
    policy = trainer_for({"env": env_with(actions=DISCRETE[1], logits=19), "algo": "dqn"}, fast=False).policy
    policy.epsilon.fill_(0.4)
    obs = {"x": np.ones((1, 3), np.float32), MASK: np.arange(19)[None] % 5 == 0}
    expected = 0.1 * obs[MASK][0]
    expected[policy.head.mode(outputs_of(policy, obs), tensors(obs)[MASK])["discrete"].item()] += 0.6
    actions, _ = act(policy, repeated(obs, 20_000))
    assert np.bincount(actions["discrete"][:, 0], minlength=19) / 20_000 == pytest.approx(expected, abs=0.015)
    assert kernels.calls == ["Act"]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_policy_that_has_diverged_still_acts_inside_the_space(kernels, bad):
    policy = trainer_for({"env": env_with(actions=CONTINUOUS[2], logits=3)}, fast=False).policy
    policy.network.output.bias.data[:] = bad
    obs = random_observations(policy, (50,), np.random.default_rng(0))
    actions, log_prob = act(policy, obs)
    assert np.take_along_axis(obs[MASK], actions["discrete"], 1).all()
    assert np.isfinite(actions["continuous"]).all() and np.isfinite(log_prob).all()


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "gelu", "silu", "leaky_relu"])
def test_an_activation_is_torchs_over_its_whole_range(kernels, activation):
    options = {"env": env_with(actions=CONTINUOUS[0]), "hidden": [1], "normalise_observations": False}
    policy = trainer_for(options | {"activation": activation}, fast=False).policy
    for name, parameter in policy.network.named_parameters():
        parameter.data.fill_("weight" in name)
    x = np.concatenate([np.linspace(-12, 12, 4001), [-1e9, -200, -88, 1e-20, 88, 200, 1e9]])
    obs = {"x": np.float32(x[:, None] * [1, 0, 0])}
    found = act(policy, obs, deterministic=True)[0]["continuous"][:, 0]
    np.testing.assert_allclose(found, outputs_of(policy, obs)[0], rtol=1e-6, atol=1.5e-6)


def test_a_separate_critic_in_torch_does_not_run_for_acting(kernels):
    policy = trainer_for({"env": env_with(), "separate_critic": True}, fast=False).policy
    calls = []
    policy.network.towers[1].register_forward_hook(lambda *given: calls.append(given))
    obs = random_observations(policy, (3,), np.random.default_rng(0))
    act(policy, obs)
    assert not calls
    assert policy(tensors(obs), torch.zeros(3, 0)).values.isfinite().all() and calls
