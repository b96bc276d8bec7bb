"""Each path that leaves torch gives the plain one's outputs and gradients."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner import hardware
from actorlearner.algorithms import IMPALA
from actorlearner.policy import arrays, still
from actorlearner.policy.acting import Acting
from actorlearner.policy.sampling import Sampler
from actorlearner.spaces.actions import Actions
from tests.parts import learner_for, plan_for, rollouts_of, tensors, update
from tests.policy.test_agreement import FLAT, SHAPES, prepared


class Dot(gym.Env):
    """A dot wanders over a still picture. Every `flash` steps the whole picture changes."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, channels=4, flash=100):
        self.observation_space, self.flash = gym.spaces.Box(0, 255, (70, 93, channels), np.uint8), flash
        self.picture = np.random.default_rng(0).integers(0, 256, self.observation_space.shape, np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        screen = self.picture.copy() if self.steps % self.flash else ~self.picture
        screen[tuple(self.np_random.integers(screen.shape))] ^= 200
        return screen, 1.0, False, self.steps > 6, {}


SCREENS = {
    "still": {"env": Dot},
    "rgb, unnormalised": {"env": partial(Dot, 3), "normalise_observations": False, "activation": "tanh"},
    "flashing, recurrent, separate": {"env": partial(Dot, 1, 4), "core": "gru", "separate_critic": True},
    "moving": SHAPES["nature"],
}


@pytest.fixture(autouse=True)
def one_thread():
    with hardware.computing(1):
        yield


def assert_same_gradients(plan, plain):
    fast, batch = deepcopy(plain).speed_up(), tensors(rollouts_of(plan, plain)[0])
    weights, results = torch.randn(3, *batch.valid.shape), []
    for policy in (fast, plain):
        now = policy.unroll(batch)
        gradients = torch.autograd.grad((torch.stack(now[:3]) * weights).sum(), list(policy.parameters()))
        results.append([*now[:3], policy.next_values(batch, now), *gradients])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("by_sigmoid", [False, True])
@pytest.mark.parametrize("options", [SHAPES[name] for name in ("mlp", "relu, separate", "one-hot", "mixed")])
def test_an_mlp_in_numpy(options, by_sigmoid, monkeypatch):
    monkeypatch.setattr(arrays, "BY_SIGMOID", by_sigmoid)
    calls = calls_of(monkeypatch, arrays.Chain, "backward")
    assert_same_gradients(*prepared(options | {"hidden": [16, 9, 8]}))
    assert calls


@pytest.mark.parametrize("envs", [32, 37])
def test_a_narrow_mlp_in_blocks(envs, monkeypatch):
    monkeypatch.setattr(arrays, "BY_BLOCKS", True)
    assert_same_gradients(*prepared(SHAPES["mlp"] | {"envs_per_actor": envs}))


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("limit", [0.08, still.MOST_CHANGED, 1])
def test_learning_skips_what_stands_still(name, limit, monkeypatch):
    monkeypatch.setattr(still, "MOST_CHANGED", limit)
    calls = calls_of(monkeypatch, still.Still, "_layer")
    assert_same_gradients(*prepared(SCREENS[name]))
    assert calls or name != "still"


@pytest.mark.parametrize("name", SCREENS)
def test_acting_skips_what_stands_still(name):
    plan, plain = prepared(SCREENS[name])
    fast, rollout = deepcopy(plain).speed_up(), rollouts_of(plan, plain)[0]
    actors = [Acting(policy, 4, np.random.default_rng(0)) for policy in (fast, plain)]
    for _ in range(2):
        for t in [0, 0, *range(9)]:
            obs = {key: array[t] for key, array in rollout.obs.items()}
            np.testing.assert_allclose(*(actor._outputs(obs) for actor in actors), atol=1e-4, rtol=1e-4)
        for actor in actors:  # features of the old weights must not be kept
            torch.nn.init.constant_(actor.policy.network.towers[0].branches[0].encoder.convolutions[0].bias, 0.5)
            actor.refresh()


def test_a_still_screen_costs_few_patches(monkeypatch):
    plan, policy = prepared(SCREENS["still"])
    batch, calls = tensors(rollouts_of(plan, policy)[0]), calls_of(monkeypatch, still.Still, "_layer")
    policy.speed_up().unroll(batch)
    assert len(calls[0][2]) < 0.1 * batch.valid.numel() * 16 * 22


def test_still_screens_in_bf16():
    plan, policy = prepared(SCREENS["still"])
    fast = deepcopy(policy).speed_up()
    fast.precision = torch.bfloat16
    batch = tensors(rollouts_of(plan, fast)[0])
    for each in (fast, policy):
        (log_prob := each.unroll(batch).log_prob).sum().backward()
        torch.testing.assert_close(log_prob, batch.log_prob, atol=0.05, rtol=0)
    for found, expected in zip(fast.parameters(), policy.parameters(), strict=True):
        assert torch.cosine_similarity(found.grad.flatten(), expected.grad.flatten(), 0) > 0.97


@pytest.mark.parametrize("rows", [5, 2**16, 2**16 + 1])
def test_gathered_rows_have_torchs_gradient(rows):
    table, index = torch.randn(rows, 3, requires_grad=True), np.array([[rows - 1, 0], [0, 2], [rows - 1, 0]])
    gathered, weights = (still._Rows.apply(table, index), table[index].flatten(1)), torch.randn(3, 6)
    torch.testing.assert_close(*(torch.autograd.grad(each, table, weights) for each in gathered))


def test_sampled_statistics_weigh_late_batches_like_early_ones():
    (normalised,) = learner_for(plan_for(env="CartPole-v1")).policy.inputs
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
    assert update(learner_for(plan), rollouts_of(plan)[0])["learner/gradient_norm"] > 0


def test_a_users_own_update_may_differentiate_twice():
    plan = plan_for(env=FLAT, algo=Curvature)
    assert update(learner_for(plan), rollouts_of(plan)[0])["curvature"] > 0


@pytest.mark.parametrize(("epsilon", "expected"), [(None, [0.2, 0, 0.3, 0.5]), (0.3, [0.1, 0, 0.1, 0.8])])
def test_draws_follow_their_probabilities(epsilon, expected):
    sampler = Sampler(Actions(gym.spaces.Discrete(4)), np.random.default_rng(0))
    outputs, mask = np.log([[0.2], [9], [0.3], [0.5]], dtype="f4").repeat(500, 1), np.tile([1, 0, 1, 1], (500, 1)) > 0
    drawn = np.concatenate([sampler.draw(outputs, mask, None, epsilon)["discrete"][:, 0] for _ in range(100)])
    assert np.bincount(drawn) / len(drawn) == pytest.approx(expected, abs=0.01)
    assert 1 not in drawn
