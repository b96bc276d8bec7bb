"""SAC's native update and acting do what plain torch does."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.fast.cases import (
    assert_near,
    env_with,
    flat,
    pick,
    random_observations,
    random_options,
    random_rollout,
    trainer_for,
)
from tests.parts import choose

BOXES = [spaces.Box(-1, 1, (1,)), spaces.Box(-3, 5, (6,)), spaces.Box(0, 1, (17,))]
SAC = {"algo": "sac", "replay_start": 1, "replay_size": 1000, "envs_per_actor": 5, "rollout_length": 6}
SMALL = SAC | {"env": env_with(actions=BOXES[1]), "hidden": [8], "updates_per_step": 0.1, "minibatch_size": 20}


def sac_options(seed):
    rng, options = np.random.default_rng([seed, 3]), random_options(seed, BOXES) | SAC
    return options | {
        "hidden": [max(3, width) for width in options["hidden"]],
        "separate_critic": False,
        "critic_layer_norm": seed % 4 != 3,
        "pessimism": pick(rng, 0.0, 0.4, 1.0),
        "policy_delay": pick(rng, 1, 2),
        "tau": 0.3,
        "initial_temperature": pick(rng, 0.05, 1.0),
        "log_std_init": pick(rng, -0.5, 1.5),
        "prioritised": pick(rng, False, True),
        "minibatch_size": pick(rng, 1, 33, 100),
        "n_step": pick(rng, 1, 3),
        "updates_per_step": 0.1,
    }


def learned(trainer):
    algorithm = trainer.algorithm
    parts = algorithm.policy.parameters(), [algorithm.log_temperature], algorithm.critics.parameters()
    return [*map(flat, parts), flat(algorithm.target.parameters())]


def assert_same_learning(plain, native):
    rng, start = np.random.default_rng(0), learned(plain)
    for number in range(3):
        batch = random_rollout(plain.policy, 6, 5, rng)
        expected, found = (each.update(batch, number / 4).metrics for each in (plain, native))
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert float(found[name]) == pytest.approx(float(value), rel=2e-3, abs=1e-4), name
    for before, ours, torchs in zip(start, learned(native), learned(plain), strict=True):
        assert_near(ours - before, torchs - before, 2e-3)
        assert not torch.equal(ours, before)
    assert [each.updates for each in native.optimisers] == [each.updates for each in plain.optimisers]


@pytest.mark.parametrize("seed", range(12))
def test_sac_learns_as_in_plain_torch(kernels, seed):
    options = sac_options(seed)
    assert_same_learning(trainer_for(options, fast=False), trainer_for(options))
    assert kernels.calls == ["SoftUpdate"] * 3


def test_threads_agree_with_plain_torch_and_give_the_same_bits_every_time(kernels):
    options = SMALL | {"hidden": [96, 96], "minibatch_size": 200, "activation": "tanh", "threads": 3}
    runs = [trainer_for(options) for _ in range(2)]
    for native in runs:
        assert_same_learning(trainer_for(options, fast=False), native)
    assert all(map(torch.equal, *map(learned, runs)))


def test_the_value_output_learns_as_in_plain_torch(kernels):
    options = SMALL | {"optimiser_eps": 1e-12, "policy_delay": 1}  # a large epsilon would hide its small gradient
    plain, native = trainer_for(options, fast=False), trainer_for(options)
    start = plain.policy.network.output.weight[-1].clone()
    assert_same_learning(plain, native)
    assert_near(*(each.policy.network.output.weight[-1] - start for each in (native, plain)), 1e-2)


def test_a_hook_on_a_critic_sends_the_updates_back_to_torch(kernels):
    trainer, seen = trainer_for(SMALL), []
    trainer.algorithm.critics.register_forward_hook(lambda *arguments: seen.append(1))
    trainer.update(random_rollout(trainer.policy, 6, 5, np.random.default_rng(0)), 0)
    assert seen
    assert "SoftUpdate" not in kernels.calls


def act(policy, obs, deterministic=False):
    choice = choose(policy, obs, deterministic)
    return torch.from_numpy(choice.actions["continuous"]), torch.from_numpy(choice.log_prob)


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_native_actions_are_torchs_and_so_are_their_log_probabilities(kernels, seed):
    policy = trainer_for(sac_options(seed) | {"log_std_init": -1.0}, fast=False).policy
    policy.epsilon.zero_()
    obs = random_observations(policy, (70,), np.random.default_rng(seed))
    outputs = policy.evaluate({key: torch.from_numpy(array) for key, array in obs.items()}).flat.outputs
    torch.testing.assert_close(act(policy, obs, True)[0], policy.head.mode(outputs, None)["continuous"])
    actions, log_prob = act(policy, obs)
    expected = policy.head.score(outputs, {"continuous": actions}, None)[0]
    torch.testing.assert_close(log_prob, expected, rtol=2e-3, atol=2e-3)
    assert kernels.calls == ["SquashedAct"] * 2


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
@torch.no_grad()
def test_native_draws_are_distributed_as_torchs(kernels, epsilon):
    policy = trainer_for(SMALL).policy
    policy.epsilon.fill_(epsilon)
    outputs = policy.evaluate({"x": torch.ones(8000, 3)}).flat.outputs
    expected = policy.head.sample(outputs, None, policy.epsilon)["continuous"]
    found = act(policy, {"x": np.ones((8000, 3), np.float32)})[0]
    shares = torch.linspace(0.1, 0.9, 9)
    below = (found[None] < expected.quantile(shares, 0)[:, None]).float().mean(1)
    torch.testing.assert_close(below, shares[:, None].expand_as(below), atol=0.04, rtol=0)
