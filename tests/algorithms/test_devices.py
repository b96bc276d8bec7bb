"""Device placement. A tensor on `meta` has no values, so any wait for the device or any stray CPU tensor raises."""

import sys
import threading
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actorlearner import load_policy
from actorlearner.actor.acting import Acting
from actorlearner.actor.inference.local import collector_for
from actorlearner.algorithms import PPO
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.envs.identity import ActorIdentity
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.modules import accelerate_policy
from actorlearner.launch.policies import first_policy
from actorlearner.policy.step import TorchRunner
from actorlearner.policy.weights import Weights
from actorlearner.processes import hardware
from tests import toys
from tests.commands import ROOT
from tests.envs.test_spaces import ACTIONS, BRIEF, NESTED, REPLAY
from tests.integration.test_inproc import with_threads
from tests.parts import plan_for, rollouts_of, tensors, trainer_for, update
from tests.tensor.envs import Constant

cuda = pytest.mark.cuda


def options_for(algo):
    if actions := {"dqn": "multi-discrete", "sac": "whole box"}.get(algo):
        replay = REPLAY | {"replay_start": 1, "updates_per_step": 1 / 16}
        replay |= {"policy_delay": 1} if algo == "sac" else {}
        return {"env": partial(toys.Sampled, NESTED, ACTIONS[actions]), "algo": algo, **replay}
    shift = {"random_shift": 2} if "ppo" in algo else {}
    return {"env": partial(toys.Sampled, NESTED, ACTIONS["mixed"]), "algo": algo, "core": "lstm", **shift}


class NoWaits(TorchDispatchMode):
    """Raises for the waits that `meta` lets pass: a blocking copy from the host, and writing through a mask."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if any(torch.is_tensor(each) and each.is_meta for each in tree_leaves(result)):
            given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
            from_host = any(each.is_cpu and (each.ndim or name == "_to_copy") for each in given)
            non_blocking = (kwargs or {}).get("non_blocking") or (name == "copy_" and args[2:] == (True,))
            assert non_blocking or not from_host, f"{name} copies from the host, and waits for the device first"
            assert name != "lift_fresh" or not result.ndim, "a tensor is made of a list, which is such a copy"
            assert not name.startswith("index_put") or all(getattr(x, "dtype", 0) != torch.bool for x in args[1])
        return result


@contextmanager
def no_waits(device):
    if device == "meta":
        with NoWaits():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@pytest.fixture(params=["meta", pytest.param("cuda", marks=cuda)])
def device(request, monkeypatch):
    if request.param == "meta":  # which has no generator of its own
        monkeypatch.setattr(torch, "Generator", HostGenerator)
    return request.param


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.index_put_((x > 0,), x[:1]),
        lambda x: 1 if x.any() else 0,
        lambda x: x.cpu(),
        lambda x: x[np.arange(2)],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_each_kind_of_wait_is_caught(wait, device):
    x = torch.ones(2, device=device)
    with pytest.raises((RuntimeError, AssertionError)), no_waits(device):
        wait(x)


ACTING = {
    "core and stack": {"core": "lstm", "transforms": ["stack=2"]},
    "masks": {"algo": "dqn", "exploration": "spread"},
    "sac": {"algo": "sac"},
}


@pytest.mark.parametrize("case", ACTING)
def test_no_step_of_a_tensor_env_waits_for_the_device(case, device):
    observations = spaces.Dict(**NESTED, action_mask=spaces.MultiBinary(12)) if case == "masks" else NESTED
    actions = {"masks": ACTIONS["multi-discrete"], "sac": toys.box(2, low=-1, high=1)}.get(case, ACTIONS["mixed"])
    plan = plan_for(env=partial(Constant, observations, actions), env_backend="tensor", **ACTING[case])
    steps_without_a_wait(plan, device)


def test_no_step_of_the_example_env_waits_for_the_device(device):
    steps_without_a_wait(plan_for(env=f"{ROOT}/examples/tensor_env.py:Drones", env_backend="tensor"), device)


def steps_without_a_wait(plan, device):
    policy = trainer_for(plan, device).policy.eval()
    with closing(collector_for(policy, plan.config, ActorIdentity(device=device))) as collector, no_waits(device):
        (writer,) = collector._writers
        writer.begin(0)
        for t in range(collector.spec.length):
            writer.act(t)
            writer.observe(t)
    assert {each.of(writer._rollout).device.type for each in collector.spec.arrays} == {device}


@cuda
@pytest.mark.parametrize("algo", ["ppo", "impala", "sac"])
def test_a_cuda_tensor_env_is_learned_from_and_scored(train, algo):
    options = {"env": f"{ROOT}/examples/tensor_env.py:Drones", "env_backend": "tensor", "device": "cuda"}
    result = train(**options, algo=algo, envs_per_actor=16, steps=4000, test_episodes=2)
    assert result.episodes and result.test["mean_return"] > 0


class Predicting(PPO):
    def extra_losses(self, batch, outputs):
        following = self.policy.evaluate(batch.next_obs).values
        return {"change": (outputs.values - following).square().mean()}


def test_extra_losses_add_no_wait(device):
    plan = plan_for(env=toys.Sampled, algo=Predicting, minibatch_size=8)
    learner, (rollout,) = trainer_for(plan, device), rollouts_of(plan)
    assert len(rollout.final_index)
    with no_waits(device):
        assert "loss/change" in learner.update(rollout, 0).metrics


def test_acting_for_an_ordinary_env_waits_only_for_its_actions(device):
    plan = plan_for(env=partial(toys.Sampled, NESTED, ACTIONS["mixed"]), core="gru")
    acting = Acting(TorchRunner(first_policy(plan).to(device), np.zeros(4), 0), 4)
    acting.begin()
    raw = {leaf.key: np.full((4, *leaf.shape), leaf.low, leaf.dtype) for leaf in plan.spaces.leaves}
    with no_waits(device):
        acting.choose(acting.observe(raw, np.ones(4, bool)))
    assert acting.core.device.type == device


@pytest.mark.parametrize("optimiser", ["adam", "rmsprop", "sgd"])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_an_update_stays_on_its_device_and_never_waits_for_it(algo, optimiser):
    plan = plan_for(**options_for(algo), optimiser=optimiser)
    learner, (rollout,) = trainer_for(plan, "meta"), rollouts_of(plan)
    with no_waits("meta"):
        found = learner.update(rollout, 0).metrics
    assert found["loss/total"].is_meta
    assert all(tensor.is_meta for tensor in [*learner.policy.parameters(), *learner.policy.buffers()])


@cuda
@pytest.mark.parametrize("algo", BUILT_IN)
def test_cuda_gives_the_cpus_loss_without_a_sync(algo):
    plan = plan_for(**options_for(algo))
    (rollout,), learner = rollouts_of(plan), trainer_for(plan, "cuda")
    expected = update(trainer_for(plan), rollout)["loss/total"]
    torch.testing.assert_close(update(learner, rollout)["loss/total"].cpu(), expected, atol=1e-2, rtol=1e-2)
    with no_waits("cuda"):
        learner.update(rollout, 0)
        learner.weights.snapshot()


def test_tf32_is_set_for_a_run_and_yields_to_a_scripts_own_choice(commands):
    script = """if True:
        import torch
        from actorlearner.processes.hardware import kernels
        torch.cuda.set_device, matmul = lambda device: None, torch.backends.cuda.matmul
        with kernels(torch.device("cuda:0"), autotune=False, tf32=True, deterministic=False):
            assert matmul.allow_tf32
        assert not matmul.allow_tf32
        matmul.fp32_precision = "tf32"
        with kernels(torch.device("cuda:0"), autotune=False, tf32=False, deterministic=False):
            assert matmul.fp32_precision == "tf32"
    """
    commands.program(sys.executable, "-c", script).ends(0)


def same_course(plain, graphed, rollouts):
    for rollout in rollouts:
        torch.testing.assert_close(
            *(update(each, rollout)["loss/total"] for each in (plain, graphed)), atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize("algo", BUILT_IN)
def test_a_graph_is_captured_once_and_only_replayed_for_its_own_shapes(algo, monkeypatch):
    captured, replayed = [], []

    def capture(module, samples, allow_unused_input):
        def replay(*arguments):
            for kept, new in zip(tree_leaves(samples), tree_leaves(arguments), strict=True):
                assert kept.shape == new.shape
                kept.copy_(new)
            replayed.append(torch.is_grad_enabled())
            return module(*samples)

        captured.append(module)
        return replay

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", capture)
    plan = plan_for(**options_for(algo))
    plain, graphed = trainer_for(plan), trainer_for(plan)
    accelerate_policy(graphed.policy, Graphed(graphed.policy.network))
    same_course(plain, graphed, rollouts_of(plan, count=3))
    assert len(captured) == 1
    assert len(replayed) >= 3
    assert all(replayed)


def test_a_replayed_graph_gives_the_features(monkeypatch):
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda module, samples, **_: module)
    plan = plan_for(**options_for("ppo"))
    policy, batch = trainer_for(plan).policy, tensors(rollouts_of(plan)[0])
    wanted = policy.unroll(batch).features
    accelerate_policy(policy, Graphed(policy.network))
    torch.testing.assert_close(policy.unroll(batch).features, wanted)


@cuda
@pytest.mark.parametrize("algo", BUILT_IN)
def test_cuda_graphs_learn_what_plain_calls_do(algo):
    plain, graphed = (plan_for(**options_for(algo), device="cuda", cuda_graphs=on) for on in (False, True))
    same_course(trainer_for(plain, "cuda"), trainer_for(graphed, "cuda"), rollouts_of(plain, count=3))


@cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("acting", [{"actors": 0}, {"actors": 1}, {"actors": 1, "actor_device": "cuda"}])
def test_a_cuda_run_loads_on_the_cpu(train, acting, precision):
    result = train(**options_for("appo"), **BRIEF, **acting, device="cuda", precision=precision)
    assert load_policy(result).device.type == "cpu"


def test_no_float64_goes_to_a_device_that_may_lack_it():
    plan = plan_for(env=partial(toys.Sampled, toys.box(3, dtype=np.float64)))
    trainer, (rollout,) = trainer_for(plan, "meta"), rollouts_of(plan)
    assert rollout.obs["observation"].dtype == np.float64
    assert trainer.feed.batch(rollout, 0).obs["observation"].dtype == torch.float32
    assert hardware.tensor(np.zeros(2), torch.device("meta")).dtype == torch.float32


def test_cudnn_does_not_tune_passes_whose_size_varies(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    plan, seen = plan_for(env=partial(toys.Sampled, toys.image(8, 8, 3)), algo="impala", fast=False), []
    trainer = trainer_for(plan)
    trainer.policy.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.benchmark))
    update(trainer, rollouts_of(plan)[0])
    assert seen == [True, False]
    assert not plan_for(env=toys.Toy, cutoff_share=0.5).config.compute.cudnn_autotune


def test_cudnn_does_not_tune_a_frozen_encoder_on_final_observations(monkeypatch):
    policy = first_policy(plan_for(env=partial(toys.Sampled, toys.image(8, 8, 3)), frozen_encoder=torch.nn.Flatten))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    seen = []
    policy.frontend.frozen.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.benchmark))
    acting = Acting(TorchRunner(policy, np.zeros(2), 0), 2)
    acting.observe({"observation": np.zeros((2, 8, 8, 3), np.uint8)}, np.ones(2, bool))
    acting.final({"observation": np.zeros((1, 8, 8, 3), np.uint8)}, np.array([1]))
    assert seen == [True, False]


def test_each_start_and_each_actor_decides_an_automatic_precision(train, monkeypatch, messages, tmp_path):
    batch = {"algo": "impala", "envs_per_actor": 16, "rollout_length": 16, "encoder": "resnet"}  # the kernels lack it
    options = {"env": partial(toys.Sampled, toys.image(8, 8, 3)), **batch}
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    run = train(**options, steps=1).run_dir
    monkeypatch.setattr(hardware, "has_bf16", lambda device: False)
    train(**options, steps=512, run_dir=run, resume_if_exists=True)
    assert [line[-4:] for line in messages if "parameters on" in line] == ["bf16", "fp32"]
    # Here only the learner's thread has bf16, and an actor's weights are read as they arrive.
    monkeypatch.setattr(hardware, "has_bf16", lambda device: threading.current_thread() is threading.main_thread())
    used, load = set(), Weights.load
    monkeypatch.setattr(
        Weights, "load", lambda self, block: used.update(x.dtype for x in self._tensors()) or load(self, block)
    )
    with_threads(tmp_path / "remote", 1, env="tests.algorithms.test_devices:Board", **batch, steps=512)
    assert torch.float32 in used
    assert torch.bfloat16 not in used
    assert [line for line in messages if "parameters on" in line][-1].endswith("bf16")


Board = partial(toys.Sampled, toys.image(8, 8, 3))


def test_ranks_draw_their_own_random_numbers_after_a_resume():
    plan, drawn = plan_for(env=toys.Toy), set()
    saved = trainer_for(plan).state_dict()
    for rank in range(3):
        trainer = trainer_for(plan, group=type("Rank", (Group,), {"rank": rank})())
        trainer.load_state_dict(saved)
        drawn.add(torch.rand(()).item())
    assert len(drawn) == 3


def test_only_the_forward_pass_of_a_graph_is_under_autocast(monkeypatch):
    seen = []

    def capture(module, samples, **_):
        module(*samples)
        seen.append(torch.is_autocast_enabled("cpu"))  # as it would be for the backward pass
        return module

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", capture)
    plan = plan_for(env=toys.Sampled, precision="bf16")
    policy, batch = trainer_for(plan).policy, tensors(rollouts_of(plan)[0])
    accelerate_policy(policy, Graphed(policy.network))
    policy.network.towers[0].register_forward_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    policy.unroll(batch)
    assert seen[:2] == [True, False]
