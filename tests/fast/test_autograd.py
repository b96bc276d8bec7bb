"""The native towers give torch's outputs and gradients, under any loss."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch.autograd import forward_ad
from torch.func import functional_call, vmap

from actorlearner.fast.modules import accelerate_policy
from tests.fast.cases import assert_near, env_with, flat, policy_for, random_observations
from tests.fast.networks import OBSERVATIONS, PASSES, network_options

GRU = {"env": env_with(), "core": "gru", "core_size": 6, "hidden": [5], "separate_critic": True, "activation": "tanh"}


def pair(options, rng):
    plain = policy_for(options)
    for key, values in random_observations(plain, (3, 4), rng).items():
        plain.input_of[key].observe(values, np.ones((3, 4), bool), lambda sums: sums)
    accelerate_policy(native := deepcopy(plain))
    return plain, native


def arguments(policy, length, slots, rng):
    obs = random_observations(policy, (length * slots,), rng)
    state = torch.from_numpy(rng.standard_normal((slots, policy.state_size), np.float32))
    resets = torch.from_numpy(rng.random((length, slots)) < 0.2) if policy.state_size else None
    return {key: torch.from_numpy(values) for key, values in obs.items()}, state, resets


def results_of(output):
    return {"outputs": output.outputs, "values": output.values, "state": output.state, "features": output.features}


def random_loss(results):
    generator = torch.Generator().manual_seed(0)
    return sum((each * torch.randn(each.shape, generator=generator)).sum() for each in results)


def assert_same_gradients(plain, native, loss, *leaves):
    expected, found = (
        torch.autograd.grad(loss(policy), [*policy.network.parameters(), *leaves], allow_unused=True)
        for policy in (plain, native)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours, theirs, 3e-4)


def assert_same_passes(options, length, slots, rng):
    plain, native = pair(options, rng)
    obs, state, resets = arguments(plain, length, slots, rng)
    with torch.no_grad():
        for name, expected in results_of(plain(obs, state, resets)).items():
            assert_near(results_of(native(obs, state, resets))[name], expected, 2e-5)
    leaves = [state.requires_grad_()] if plain.state_size else []
    assert_same_gradients(plain, native, lambda p: random_loss(results_of(p(obs, state, resets)).values()), *leaves)


@pytest.mark.parametrize("seed", range(42))
def test_both_passes_equal_those_of_torch(kernels, seed):
    options = network_options(seed)
    assert_same_passes(options, options["rollout_length"], options["envs_per_actor"], np.random.default_rng(seed))
    assert set(kernels.calls) == PASSES


def test_a_category_outside_its_space_reads_no_weight(kernels):
    options = {"env": env_with(OBSERVATIONS["one-hot"]), "hidden": [5], "activation": "tanh"}
    _, native = pair(options, rng := np.random.default_rng(0))
    obs, state, _ = arguments(native, 1, 4, rng)
    obs["x"][:] = torch.tensor([1000, -4, 37, 36])  # the space goes from -3 to 36
    far, below, above, last = native(obs, state).features
    assert torch.equal(below, far) and torch.equal(above, far) and not torch.equal(last, far)
    assert kernels.calls == ["TowersForward"]


@pytest.mark.parametrize("kind", ["flags", "flags in a strip", "large flags"])
def test_blocks_with_few_flags_and_with_many_share_a_pass(kernels, kind):
    options = {"env": env_with(OBSERVATIONS[kind]), "observation_kinds": {"board": "image"}, "activation": "silu"}
    plain, native = pair(options, rng := np.random.default_rng(0))
    obs, state, _ = arguments(plain, 1, 150, rng)
    chance = torch.where(torch.arange(150) // 64 == 1, 0.9, 0.05)
    obs["board"][:] = torch.from_numpy(rng.random(obs["board"].shape)) < chance[:, None, None, None]
    assert_near(native(obs, state).features, plain(obs, state).features, 2e-5)
    assert_same_gradients(plain, native, lambda policy: random_loss(results_of(policy(obs, state)).values()))
    assert set(kernels.calls) == PASSES


@pytest.mark.parametrize(
    ("options", "few", "enough"),
    [
        ({"env": env_with(), "hidden": [64, 64]}, 32, 256),
        ({"env": env_with({"x": Box(0, 9, (30, 30, 3), np.uint8)})}, 2, 3),
    ],
)
def test_torch_keeps_the_passes_that_are_too_small_for_the_kernels(options, few, enough):
    _, native = pair(options, rng := np.random.default_rng(0))
    towers = native.forward_pass.native_towers(native, native.network)
    assert [towers.takes(*arguments(native, 1, rows, rng)) for rows in (few, enough)] == [False, True]


def test_more_entities_than_the_tape_keeps_are_run_again(kernels):
    options = {"env": env_with(OBSERVATIONS["set"]), "max_entities": 90, "hidden": [7], "activation": "tanh"}
    assert_same_passes(options, 1, 70, np.random.default_rng(0))
    assert set(kernels.calls) == PASSES


@pytest.mark.parametrize("separate_critic", [False, True])
@pytest.mark.parametrize("network", [{"core": "lstm", "core_size": 80}, {"hidden": [200, 200]}])
def test_threads_give_the_same_gradients(kernels, monkeypatch, network, separate_critic):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    options = {"env": env_with(), "activation": "tanh", "separate_critic": separate_critic} | network
    assert_same_passes(options, 10, 29, np.random.default_rng(0))
    assert set(kernels.calls) == PASSES


@pytest.mark.parametrize("used", ["outputs", "values", "features"])
def test_a_tower_that_the_loss_does_not_use_gets_no_gradient(kernels, used):
    plain, native = pair(GRU | {"core": "none"}, rng := np.random.default_rng(0))
    given = arguments(plain, 3, 4, rng)
    assert_same_gradients(plain, native, lambda policy: random_loss([results_of(policy(*given))[used]]))
    assert set(kernels.calls) == PASSES


def test_without_the_critics_keys_only_the_actor_runs(kernels):
    options = GRU | {"env": env_with(OBSERVATIONS["one-hots"]), "critic_only": ["c"]}
    plain, native = pair(options, rng := np.random.default_rng(0))
    obs, state, resets = arguments(plain, 3, 4, rng)
    del obs["c"]
    found, expected = native(obs, state, resets), plain(obs, state, resets)
    torch.testing.assert_close(results_of(found), results_of(expected), equal_nan=True)
    assert_same_gradients(plain, native, lambda policy: random_loss([policy(obs, state, resets).state]))
    assert set(kernels.calls) == PASSES


@pytest.mark.parametrize("core", ["gru", "lstm"])
def test_second_derivatives_follow_a_state_from_pass_to_pass(kernels, core):
    plain, native = pair(GRU | {"core": core}, rng := np.random.default_rng(0))
    obs, state, resets = arguments(plain, 3, 4, rng)

    def penalty(policy):
        output = policy(obs, policy(obs, state, resets).state, resets)
        loss = random_loss([output.outputs, output.values])
        gradients = torch.autograd.grad(loss, list(policy.network.parameters()), create_graph=True)
        return sum(each.square().sum() for each in gradients)

    assert_same_gradients(plain, native, penalty)
    assert kernels.calls.count("TowersForward") == 2


def test_the_features_lie_between_the_towers_and_the_outputs(kernels):
    plain, native = pair(GRU, rng := np.random.default_rng(0))
    given = arguments(plain, 3, 4, rng)

    def with_half_the_gradient(policy):
        output = policy(*given)
        output.features.register_hook(lambda gradient: gradient / 2)
        return random_loss([output.outputs, output.values])

    assert_same_gradients(plain, native, with_half_the_gradient)
    assert set(kernels.calls) == PASSES


def test_a_backward_pass_can_be_repeated_after_the_observations_have_changed(kernels):
    plain, native = pair(
        GRU | {"env": env_with(OBSERVATIONS["set"]), "max_entities": 4}, rng := np.random.default_rng(0)
    )
    obs, state, resets = arguments(plain, 3, 4, rng)
    loss = random_loss([native(obs, state, resets).outputs])
    first = flat(torch.autograd.grad(loss, list(native.network.towers[0].parameters()), retain_graph=True))
    obs["things"].zero_()
    assert torch.equal(flat(torch.autograd.grad(loss, list(native.network.towers[0].parameters()))), first)
    assert kernels.calls.count("TowersBackward") == 2


def by_the_observation(policy, obs, state):
    x = obs["x"].clone().requires_grad_()
    return torch.autograd.grad(policy({"x": x}, state).values.sum(), x)[0]


def in_forward_mode(policy, obs, state):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(obs["x"], torch.ones_like(obs["x"]))
        return forward_ad.unpack_dual(policy({"x": dual}, state).values).tangent


def mapped(policy, obs, state):
    return vmap(lambda x: policy({"x": x}, state).values)(obs["x"].view(2, -1, 3))


def with_other_weights(policy, obs, state):
    doubled = {name: 2 * parameter for name, parameter in policy.named_parameters()}
    return functional_call(policy, doubled, (obs, state)).values


def changed(change):
    def run(policy, obs, state):
        change(policy.network.towers[1].branches[0].encoder)
        return policy(obs, state).values

    return run


@pytest.mark.parametrize(
    "use",
    [
        by_the_observation,
        in_forward_mode,
        mapped,
        with_other_weights,
        changed(lambda mlp: mlp[0].register_forward_hook(lambda _, x, y: 2 * y)),
        changed(lambda mlp: setattr(mlp[1], "forward", torch.sin)),
        changed(lambda mlp: mlp.__setitem__(1, torch.nn.LeakyReLU(0.5))),
        changed(lambda mlp: mlp.append(torch.nn.Softplus())),
    ],
)
def test_what_the_kernels_would_miss_runs_in_torch(kernels, use):
    plain, native = pair(GRU | {"core": "none", "normalise_observations": False}, rng := np.random.default_rng(0))
    obs, state, _ = arguments(plain, 3, 4, rng)
    native(obs, state)
    assert kernels.calls.count("TowersForward") == 1
    torch.testing.assert_close(use(native, obs, state), use(plain, obs, state))
    assert kernels.calls.count("TowersForward") == 1
