"""Each path that leaves torch gives the plain one's outputs and gradients."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner import hardware
from actorlearner.algorithms import IMPALA
from actorlearner.fast import acting_for, changed_patches, numpy_mlp
from actorlearner.fast.acting import NumpyActing, NumpySampling
from actorlearner.fast.modules import accelerate_policy
from actorlearner.fast.optimiser import FunctionalRule
from actorlearner.fast.sampling import Sampler
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import EpsilonGreedy, Head
from actorlearner.spaces.actions import Actions
from tests.parts import plan_for, rollouts_of, tensors, trainer_for, update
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


def accelerated(policy):
    accelerate_policy(copy := deepcopy(policy))
    return copy


def assert_same_gradients(plan, plain):
    fast, batch = accelerated(plain), tensors(rollouts_of(plan, plain)[0])
    weights, results = torch.randn(3, *batch.valid.shape), []
    for policy in (fast, plain):
        now = policy.unroll(batch)
        gradients = torch.autograd.grad((torch.stack(list(now)[:3]) * weights).sum(), list(policy.parameters()))
        results.append([*list(now)[:3], policy.next_values(batch, now), *gradients])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("by_sigmoid", [False, True])
@pytest.mark.parametrize("options", [SHAPES[name] for name in ("mlp", "relu, separate", "one-hot", "mixed")])
def test_an_mlp_in_numpy(options, by_sigmoid, monkeypatch):
    monkeypatch.setattr(numpy_mlp, "BY_SIGMOID", by_sigmoid)
    calls = calls_of(monkeypatch, numpy_mlp.NumpyMLP, "backward")
    assert_same_gradients(*prepared(options | {"hidden": [16, 9, 8]}))
    assert calls


@pytest.mark.parametrize("envs", [32, 37])
def test_a_narrow_mlp_in_blocks(envs, monkeypatch):
    monkeypatch.setattr(numpy_mlp, "BY_BLOCKS", True)
    products, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, out: products.append(b.ndim) or matmul(a, b, out=out))
    assert_same_gradients(*prepared(SHAPES["mlp"] | {"envs_per_actor": envs}))
    assert 3 in products


def test_a_wide_layer_in_numpy(monkeypatch):
    calls = calls_of(monkeypatch, numpy_mlp._Linear, "apply")
    assert_same_gradients(*prepared(SHAPES["gelu, plain start"] | {"hidden": [256, 256]}))
    assert calls


@pytest.mark.parametrize("name", ["mlp", "relu, separate", "one-hot", "mixed", "masked"])
def test_acting_in_numpy_agrees_with_torch(name):
    plan, policy = prepared(SHAPES[name])
    obs = {key: array[0] for key, array in rollouts_of(plan, policy)[0].obs.items()}
    fast, plain = (
        acting_for(policy, plan.config.compute, np.zeros(4), 0, True),
        TorchActing(policy, np.zeros(4), 0, True),
    )
    assert type(fast) is NumpyActing
    for acting in (fast, plain):
        acting.begin()
        acting.submit(obs)
    torch.testing.assert_close(fast.result(), plain.result())
    np.testing.assert_allclose(fast.forward(obs), NumpySampling.forward(fast, obs), atol=1e-5)


def test_bootstraps_from_the_same_pass_equal_those_from_a_second():
    plan, policy = prepared(SHAPES["mlp"])
    batch = tensors(rollouts_of(plan, policy)[0])
    outputs = accelerated(policy).unroll(batch)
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
        trainer.policy,
        trainer.optimiser.rule,
        acting_for(trainer.policy, plan.config.compute, np.zeros(4), 0, False),
    ]
    assert [type(part).__module__.startswith("actorlearner.fast") for part in parts] == [fast] * 3
    assert isinstance(trainer.optimiser.rule, FunctionalRule) == fast
    for network in (trainer.policy.network, getattr(trainer.algorithm, "target", trainer.policy.network)):
        assert any(type(part).__module__.startswith("actorlearner.fast") for part in network.modules()) == fast


class Hooked(IMPALA):
    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.rows = []
        for layer in policy.network.towers.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Tanh):
                layer.register_forward_hook(lambda layer, inputs, output: self.rows.append(len(output)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_forward_hooks_fire_at_any_batch_size(precision):
    plan = plan_for(env=FLAT, algo=Hooked, envs_per_actor=64, precision=precision)
    update(trainer := trainer_for(plan), rollouts_of(plan)[0])
    assert trainer.algorithm.rows.count(512) == 4


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("limit", [0.08, changed_patches.MOST_CHANGED, 1])
def test_learning_skips_what_stands_still(name, limit, monkeypatch):
    monkeypatch.setattr(changed_patches, "MOST_CHANGED", limit)
    calls = calls_of(monkeypatch, changed_patches.ChangedPatchConv, "_layer")
    assert_same_gradients(*prepared(SCREENS[name]))
    assert calls or name != "still"


@pytest.mark.parametrize("name", SCREENS)
def test_acting_skips_what_stands_still(name, monkeypatch):
    calls = calls_of(monkeypatch, changed_patches.ChangedPatchConv, "_since_last_step")
    plan, plain = prepared(SCREENS[name])
    fast, rollout = accelerated(plain), rollouts_of(plan, plain)[0]
    actors = [NumpySampling(policy, np.zeros(4), 0) for policy in (fast, plain)]
    for _ in range(2):
        for actor in actors:
            actor.begin()
        for t in [0, 0, *range(9)]:
            obs = {key: array[t] for key, array in rollout.obs.items()}
            np.testing.assert_allclose(*(actor.forward(obs) for actor in actors), atol=1e-4, rtol=1e-4)
        for actor in actors:  # features of the old weights must not be kept
            torch.nn.init.constant_(actor.policy.network.towers[0].branches[0].encoder.convolutions[0].bias, 0.5)
    assert calls


def test_a_still_screen_costs_few_patches(monkeypatch):
    plan, policy = prepared(SCREENS["still"])
    batch, calls = (
        tensors(rollouts_of(plan, policy)[0]),
        calls_of(monkeypatch, changed_patches.ChangedPatchConv, "_layer"),
    )
    accelerated(policy).unroll(batch)
    assert len(calls[0][2]) < 0.1 * batch.valid.numel() * 16 * 22


def test_still_screens_in_bf16():
    plan, policy = prepared(SCREENS["still"])
    fast = accelerated(policy)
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
    gathered, weights = (changed_patches._Rows.apply(table, index), table[index].flatten(1)), torch.randn(3, 6)
    torch.testing.assert_close(*(torch.autograd.grad(each, table, weights) for each in gathered))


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
    plan = plan_for(env=FLAT, algo=Curvature)
    assert update(trainer_for(plan), rollouts_of(plan)[0])["curvature"] > 0


@pytest.mark.parametrize(("epsilon", "expected"), [(None, [0.2, 0, 0.3, 0.5]), (0.3, [0.1, 0, 0.1, 0.8])])
def test_draws_follow_their_probabilities(epsilon, expected):
    sampler = Sampler(
        head := (EpsilonGreedy if epsilon else Head)(Actions(gym.spaces.Discrete(4)), 0.0), np.random.default_rng(0)
    )
    outputs, mask = np.log([[0.2], [9], [0.3], [0.5]], dtype="f4").repeat(500, 1), np.tile([1, 0, 1, 1], (500, 1)) > 0
    drawn = np.concatenate([sampler.draw(outputs, mask, None, epsilon)["discrete"][:, 0] for _ in range(100)])
    inputs = torch.tensor(outputs), torch.tensor(mask), torch.tensor(epsilon or 0), torch.Generator().manual_seed(0)
    for actions in (drawn, torch.cat([head.sample(*inputs)["discrete"][:, 0] for _ in range(100)]).numpy()):
        assert np.bincount(actions) / len(actions) == pytest.approx(expected, abs=0.01)
        assert 1 not in actions
