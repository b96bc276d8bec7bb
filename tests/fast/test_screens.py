"""Skipping what stands still on a screen gives the plain convolutions' outputs and gradients."""

from contextlib import closing
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner.actor.inference.local import collector_for
from actorlearner.envs.identity import ActorIdentity
from actorlearner.fast import changed_patches, native_cnn
from actorlearner.fast.modules import accelerate_policy
from actorlearner.fast.native import binding
from actorlearner.fast.native_cnn import NativeCNN
from actorlearner.processes import hardware
from tests.parts import rollouts_of, tensors
from tests.policy.test_agreement import SHAPES, prepared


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
        scores = now.log_prob, now.entropy, now.values
        gradients = torch.autograd.grad((torch.stack(scores) * weights).sum(), list(policy.parameters()))
        results.append([*scores, now.features, policy.next_values(batch, now), *gradients])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("limit", [0.08, 1])
def test_learning_skips_what_stands_still_natively(kernels, name, limit, monkeypatch):
    monkeypatch.setattr(changed_patches, "MOST_CHANGED", limit)
    assert_same_gradients(*prepared(SCREENS[name] | {"fast": False}))
    assert "Encode" in kernels.calls
    assert ("EncodeBackward" in kernels.calls) == (limit == 1)


def test_more_changes_at_one_place_than_the_kernels_take_at_a_time(kernels, monkeypatch):
    monkeypatch.setattr(changed_patches, "MOST_CHANGED", 1)
    assert_same_gradients(*prepared(SHAPES["nature"] | {"envs_per_actor": 13, "activation": "elu", "fast": False}))
    assert "EncodeBackward" in kernels.calls


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("limit", [0.08, 1])
def test_learning_skips_what_stands_still_in_torch(name, limit, monkeypatch):
    monkeypatch.setattr(changed_patches, "MOST_CHANGED", limit)
    monkeypatch.setattr(NativeCNN, "suits", lambda cnn: False)
    calls = calls_of(monkeypatch, changed_patches.ChangedPatchConv, "_layer")
    assert_same_gradients(*prepared(SCREENS[name]))
    assert calls or limit < 1


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("steps_kept", [2, 16])
def test_acting_skips_what_stands_still(kernels, name, steps_kept, monkeypatch):
    monkeypatch.setattr(native_cnn, "_STEPS_KEPT", steps_kept)
    plan, plain = prepared(SCREENS[name])
    policy = accelerated(plain)
    with closing(collector_for(policy, plan.config, ActorIdentity())) as collector:
        for _ in range(2):
            kernels.calls.clear()
            batch = tensors(collector.collect(0))
            assert kernels.calls.count("Encode") == 8 * len(plain.network.towers)
            torch.testing.assert_close(batch.log_prob, plain.unroll(batch).log_prob, atol=1e-4, rtol=1e-4)
            for each in (policy, plain):  # features of the old weights must not be kept
                torch.nn.init.constant_(each.network.towers[0].branches[0].encoder.convolutions[0].bias, 0.5)


@pytest.mark.parametrize("native", [False, True])
def test_a_still_screen_costs_few_patches(monkeypatch, native):
    monkeypatch.setattr(NativeCNN, "suits", lambda cnn: native)
    plan, policy = prepared(SCREENS["still"])
    batch = tensors(rollouts_of(plan, policy)[0])
    calls = calls_of(
        monkeypatch, *((binding.Kernels, "run") if native else (changed_patches.ChangedPatchConv, "_layer"))
    )
    accelerated(policy).unroll(batch)
    patches = calls[0][1].given["layers"][0].given["used"] if native else len(calls[0][2])
    assert patches < 0.1 * batch.valid.numel() * 16 * 22


@pytest.mark.parametrize("native", [False, True])
def test_skipping_can_be_differentiated_twice(monkeypatch, native):
    monkeypatch.setattr(NativeCNN, "suits", lambda cnn: native)
    monkeypatch.setattr(changed_patches, "MOST_CHANGED", 1)
    calls = calls_of(monkeypatch, native_cnn._Sums if native else changed_patches._Rows, "apply")
    plan, plain = prepared(SCREENS["rgb, unnormalised"])
    batch, results = tensors(rollouts_of(plan, plain)[0]), []
    for policy in (accelerated(plain), plain):
        parameters = list(policy.parameters())
        gradients = torch.autograd.grad(policy.unroll(batch).values.square().sum(), parameters, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in gradients), parameters))
    assert calls
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-3 * expected.abs().max()


def test_hooks_on_a_convolution_fire():
    plan, policy = prepared(SCREENS["still"])
    batch, fast, rows = tensors(rollouts_of(plan, policy)[0]), accelerated(policy), []
    fast.network.towers[0].branches[0].encoder.convolutions[0].register_forward_hook(
        lambda _, x, y: rows.append(len(y))
    )
    fast.unroll(batch)
    assert rows == [32]


def test_still_screens_in_bf16():
    plan, policy = prepared(SCREENS["still"])
    fast = accelerated(policy)
    plain = deepcopy(policy)
    fast.precision = plain.precision = torch.bfloat16
    batch = tensors(rollouts_of(plan, fast)[0])
    for each in (fast, plain, policy):
        (log_prob := each.unroll(batch).log_prob).sum().backward()
        torch.testing.assert_close(log_prob, batch.log_prob, atol=0.05, rtol=0)
    for *rounded, exact in zip(fast.parameters(), plain.parameters(), policy.parameters(), strict=True):
        ours, torchs = (torch.cosine_similarity(each.grad.flatten(), exact.grad.flatten(), 0) for each in rounded)
        assert ours > min(0.97, torchs - 0.02)


@pytest.mark.parametrize("rows", [5, 2**16, 2**16 + 1])
def test_gathered_rows_have_torchs_gradient(rows):
    table, index = torch.randn(rows, 3, requires_grad=True), np.array([[rows - 1, 0], [0, 2], [rows - 1, 0]])
    gathered, weights = (changed_patches._Rows.apply(table, index), table[index].flatten(1)), torch.randn(3, 6)
    torch.testing.assert_close(*(torch.autograd.grad(each, table, weights) for each in gathered))
