from functools import partial

import pytest
import torch

from actorlearner import RunFailed
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.optimiser import Diverged, Optimiser
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.config.schema import OptimiserConfig
from actorlearner.fast.optimiser import FunctionalOptimiser
from tests import toys
from tests.commands import metrics, summary, weights
from tests.envs.test_spaces import BRIEF, NESTED, REPLAY
from tests.parts import plan_for, rollouts_of, trainer_for, update


def finite(run):
    return all(tensor.isfinite().all() for tensor in weights(run).values())


@pytest.mark.parametrize("decay", [None, 0.1])
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_steps_equal_torchs_own_optimiser_with_clipping(kind, fast, decay):
    ours, theirs = (torch.nn.Parameter(torch.arange(4.0)) for _ in range(2))
    config = OptimiserConfig(optimiser=kind.__name__.lower(), lr=0.1, weight_decay=decay)
    optimiser = (FunctionalOptimiser if fast else Optimiser)([ours], config, Group())
    reference = kind([theirs], lr=0.1, eps=1e-5, **({} if decay is None else {"weight_decay": decay}))
    for size in (1.0, 0.01, 5.0):
        optimiser.step(size * ours.square().sum())
        reference.zero_grad()
        (size * theirs.square().sum()).backward()
        torch.nn.utils.clip_grad_norm_([theirs], 1.0)
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["adam", "nadam", "radam", "adamax"])
def test_every_optimiser_with_betas_takes_beta2(name):
    def betas(**options):
        plan = plan_for(env=toys.Toy, algo="impala", optimiser=name, fast=False, **options)
        return trainer_for(plan).optimiser.rule.optimiser.param_groups[0]["betas"]

    assert betas(adam_beta2=0.5) == (0.9, 0.5)
    assert betas() == (0.9, 0.99 if name == "adam" else 0.999)  # IMPALA's own choice is for Adam


def test_beta2_gets_a_warning_where_there_are_no_betas(messages):
    plan_for(env=toys.Toy, algo="impala", optimiser="sgd", adam_beta2=0.5)
    assert any("--adam-beta2 will have no effect" in line for line in messages)


def test_a_bad_update_is_skipped_and_several_in_a_row_stop_the_run():
    parameter = torch.nn.Parameter(torch.ones(2))
    optimiser = Optimiser([parameter], OptimiserConfig(max_bad_updates=3, lr=0), Group())
    for factor in (torch.nan, torch.inf, 1.0, torch.nan, torch.nan):
        optimiser.step(factor * parameter.sum())
    assert optimiser.check()["learner/skipped_updates"] == 4
    with pytest.raises(Diverged, match="3 updates in a row"):
        optimiser.step(torch.nan * parameter.sum())
    assert parameter.tolist() == [1, 1]


@pytest.mark.parametrize("algo", ["impala", "ppo"])
@pytest.mark.parametrize("lr", [10, 1e30])
def test_far_too_high_a_rate_sends_no_nan_to_the_env_or_the_checkpoint(train, tmp_path, algo, lr):
    env = partial(toys.Sampled, toys.box(3), toys.box(2, low=-1, high=1), lambda action: 1e-9 * action[0])
    try:
        train(env=env, algo=algo, lr=lr, activation="relu", **BRIEF | {"steps": 1600}, run_dir=tmp_path)
    except RunFailed as error:
        assert "Lower --lr" in str(error)
        assert summary(tmp_path)["stop_reason"] == "error"
    assert finite(tmp_path)


@pytest.mark.parametrize("actors", [0, 1])
@pytest.mark.parametrize("algo", ["impala", "dqn"])
def test_bad_numbers_from_an_env_are_named_and_left_out(train, messages, algo, actors):
    options = {"algo": algo, "actors": actors, **BRIEF, **(REPLAY if algo == "dqn" else {})}
    result = train(env=partial(toys.Faulty, "numbers", at=3), **options)
    assert any("actor 0, env 0: observation holds inf" in line for line in messages)
    assert any("actor 0, env 0: reward holds nan" in line for line in messages)
    assert finite(result.run_dir)
    assert result.mean_return_100 == 5
    assert metrics(result.run_dir)[-1]["learner/skipped_updates"] == 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_mixed_precision_trains(train, algo, precision):
    options = REPLAY | {"updates_per_step": 1 / 16} if algo in ("dqn", "sac") else {"core": "lstm"}
    env = toys.Steered if algo == "sac" else partial(toys.Sampled, NESTED)
    result = train(env=env, algo=algo, precision=precision, **BRIEF, **options)
    last = metrics(result.run_dir)[-1]
    assert finite(result.run_dir)
    assert last["learner/skipped_updates"] < result.gradient_steps
    assert ("learner/loss_scale" in last) == (precision == "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiling_changes_no_result(monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    plans = [plan_for(env="CartPole-v1", compile=wanted) for wanted in (False, True)]
    plain, compiled = (update(trainer_for(plan), rollouts_of(plan)[0]) for plan in plans)
    assert {name: float(value) for name, value in compiled.items()} == pytest.approx(plain, abs=1e-5, rel=1e-4)
