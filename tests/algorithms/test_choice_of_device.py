"""`--device auto` takes the device that should be fastest, and says why."""

import runpy
from functools import partial

import pytest
import torch
from packaging import tags

from actorlearner import UsageError
from actorlearner.launch import devices
from actorlearner.policy.weights import Weights
from actorlearner.processes import hardware
from tests import toys
from tests.commands import ROOT
from tests.envs.test_spaces import BRIEF
from tests.parts import plan_for
from tests.stand_in import stand_in


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(hardware, "card", lambda: "mps")
    monkeypatch.setattr(hardware, "cpus", lambda: 4)


@pytest.mark.parametrize(
    ("options", "name", "reason"),
    [
        ({}, "cpu", "native kernels"),
        ({"core": "gru"}, "cpu", "native kernels"),
        ({"env": "Pendulum-v1", "algo": "sac"}, "cpu", "native kernels"),
        ({"env": partial(toys.Sampled, toys.image(10, 10, 4))}, "cpu", "native kernels"),
        ({"hidden": [1024, 1024]}, "mps", "large"),
        ({"env": partial(toys.Sampled, toys.image(40, 40, 3))}, "mps", "screens"),
        ({"fast": False}, "mps", "in torch"),
        ({"env": f"{ROOT}/examples/tensor_env.py:Drones", "env_backend": "tensor"}, "mps", "the env"),
    ],
)
def test_a_small_network_stays_in_the_kernels(card, options, name, reason):
    usual = {"env": "CartPole-v1", "steps": 100_000, "minibatch_size": 256, "device": "auto"}
    with stand_in():
        plan = plan_for(**usual | options)
        choice = devices.choose(plan.config, plan.policy_spaces)
    assert choice.name == name and reason in choice.reason
    assert plan.config.compute.device == "auto"  # so that a resume on another machine chooses again


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="the card must be one that torch cannot use")
def test_a_card_that_cannot_be_used_is_named_and_auto_goes_on(card, train, messages):
    train(env=toys.Toy, device="auto", fast=False, **BRIEF)
    assert any("auto chose cpu as the device, since torch sees mps, but cannot use it" in line for line in messages)
    with pytest.raises(UsageError, match="Use cpu, or a build of torch that supports this GPU"):
        train(env=toys.Toy, device="mps", **BRIEF)


def test_a_device_has_the_name_that_its_tensors_give():
    with stand_in():
        assert str(hardware.device("mps")) == "mps:0"


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_acts_only_in_a_precision_that_it_is_fast_at(monkeypatch, has_bf16):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: has_bf16)
    used = [hardware.acting_precision(name, torch.device("cpu")) for name in ("fp32", "bf16", "fp16")]
    assert used == ["fp32", "bf16" if has_bf16 else "fp32", "fp32"]
    assert hardware.acting_precision("fp16", torch.device("cuda")) == "fp16"


def test_weights_of_mixed_dtypes_are_copied_in_lists_of_one(monkeypatch):
    layers, lists, copy = [torch.nn.Linear(2, 2) for _ in range(3)], [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda a, b: lists.append({x.dtype for x in a}) or copy(a, b))
    Weights(layers, {layers[1].weight: torch.bfloat16}).snapshot()
    assert lists == [{torch.float32}, {torch.bfloat16}]


@pytest.mark.parametrize(("target", "machine"), [("", "arm64"), ("11.0", "arm64"), ("10.13", "x86_64")])
def test_a_macs_wheel_has_a_tag_that_pip_takes(monkeypatch, target, machine):
    pytest.importorskip("hatchling")
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)
    for name, value in {"system": "Darwin", "machine": machine, "mac_ver": ("14.5", (), machine)}.items():
        monkeypatch.setattr(f"platform.{name}", lambda value=value: value)
    tag = runpy.run_path(str(ROOT / "hatch_build.py"))["platform_tag"]()
    assert tag.endswith(machine) and tag in tags.mac_platforms((14, 5), machine)
