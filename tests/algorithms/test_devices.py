"""Device placement. A tensor on `meta` has no values, so any wait for the device or any stray CPU tensor raises."""

import sys
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from actorlearner import load_policy
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.modules import accelerate_policy
from tests import toys
from tests.envs.test_spaces import ACTIONS, BRIEF, NESTED, REPLAY
from tests.parts import plan_for, rollouts_of, trainer_for, update

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def options_for(algo):
    if algo == "dqn":
        return {
            "env": partial(toys.Sampled, NESTED, ACTIONS["multi-discrete"]),
            "algo": algo,
            **REPLAY,
            "replay_start": 1,
        }
    shift = {"random_shift": 2} if "ppo" in algo else {}
    return {"env": partial(toys.Sampled, NESTED, ACTIONS["mixed"]), "algo": algo, "core": "lstm", **shift}


@pytest.mark.parametrize("optimiser", ["adam", "rmsprop", "sgd"])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_an_update_stays_on_its_device_and_never_waits_for_it(algo, optimiser):
    plan = plan_for(**options_for(algo), optimiser=optimiser)
    learner, (rollout,) = trainer_for(plan, "meta"), rollouts_of(plan)
    found = update(learner, rollout)
    learner.policy.observe(rollout, learner.group.all_reduce_sum)
    assert found["loss/total"].is_meta
    assert all(tensor.is_meta for tensor in [*learner.policy.parameters(), *learner.policy.buffers()])


@cuda
@pytest.mark.parametrize("algo", BUILT_IN)
def test_cuda_gives_the_cpus_loss_without_a_sync(algo):
    plan = plan_for(**options_for(algo))
    (rollout,), learner = rollouts_of(plan), trainer_for(plan, "cuda")
    expected = update(trainer_for(plan), rollout)["loss/total"]
    torch.testing.assert_close(update(learner, rollout)["loss/total"].cpu(), expected, atol=1e-2, rtol=1e-2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        update(learner, rollout)
        learner.policy.observe(rollout, learner.group.all_reduce_sum)
        learner.weights.snapshot()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_tf32_is_set_for_a_run_and_yields_to_a_scripts_own_choice(commands):
    script = """if True:
        import torch
        from actorlearner.config.schema import ComputeConfig
        from actorlearner.hardware import kernels
        torch.cuda.set_device, matmul = lambda device: None, torch.backends.cuda.matmul
        with kernels(ComputeConfig(), torch.device("cuda:0")):
            assert matmul.allow_tf32
        assert not matmul.allow_tf32
        matmul.fp32_precision = "tf32"
        with kernels(ComputeConfig(tf32=False), torch.device("cuda:0")):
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
