"""What `auto` chooses, and how each algorithm's defaults follow the budget and the episodes."""

import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner.algorithms import Algorithm, registry
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.horizon import Horizon
from actorlearner.algorithms.task import LARGE_BUDGET, Task
from actorlearner.cli import main
from actorlearner.config import loading
from actorlearner.launch.resolve import resolve
from actorlearner.policy.cores import Core
from actorlearner.processes import hardware
from tests import toys
from tests.commands import checkpoint, metrics
from tests.parts import plan_for, rollouts_of, trainer_for

SCREEN = partial(toys.Sampled, toys.image(84, 84, 3))


def resolved(env=toys.Toy, **options):
    return resolve(loading.gather(None, {"env": env, "device": "cpu"} | options), "train")[0].options()


def batch_size(options):
    return options["envs_per_actor"] * options["rollout_length"] * options["batch_rollouts"]


@pytest.mark.parametrize(
    ("env", "options", "algo"),
    [
        (toys.Toy, {"steps": 20_000}, "ppo"),
        (toys.Toy, {"steps": 1_000_000}, "ppo"),
        (toys.Steered, {"steps": 20_000}, "sac"),
        (toys.Steered, {"steps": 20_000, "core": "gru"}, "sac"),
        (toys.Steered, {"steps": 20_000, "clip": 0.1}, "ppo"),
        (partial(toys.Sampled, None, toys.box(2)), {"steps": 20_000}, "ppo"),
        (toys.Steered, {"steps": 200_000}, "ppo"),
        (toys.Steered, {"steps": 1_000}, "ppo"),
        (toys.Toy, {"steps": 100_000_000}, "appo"),
        (toys.Toy, {"steps": 100_000, "actors": 16}, "appo"),
        (toys.Toy, {"steps": 100_000, "rho_max": 2.0}, "appo"),
        (toys.Toy, {"steps": 100_000, "target_period": 50}, "dqn"),
        (toys.Steered, {"steps": 200_000, "tau": 0.01}, "sac"),
        (SCREEN, {}, "impala"),
    ],
)
def test_auto_follows_the_spaces_the_budget_and_the_options(messages, caplog, env, options, algo):
    caplog.set_level(logging.INFO, "actorlearner")
    found = resolved(env, **options)
    assert found["algo"] == algo and options.items() <= found.items()
    assert any(line.startswith(f"auto chose {algo}, since") for line in messages)
    assert not any("no effect" in line for line in messages)
    if algo in ("appo", "impala"):
        assert (found["lag"], found["advantages"]) == ("free", "vtrace")


@pytest.mark.parametrize("algo", ["ppo", "appo", "impala", "a2c", "dqn", "sac"])
def test_a_small_budget_gets_more_gradient_steps_for_each_env_step(algo):
    def rate(steps):
        options = resolved(toys.Steered if algo == "sac" else toys.Toy, algo=algo, steps=steps, actors=1)
        if algo in ("dqn", "sac"):
            return options["updates_per_step"]
        return options.get("epochs", 1) / (options["minibatch_size"] or batch_size(options))

    small, middling, large = map(rate, (50_000, 1_000_000, LARGE_BUDGET))
    assert small > middling >= large and small >= 4 * large and rate(100 * LARGE_BUDGET) == large


def test_more_actors_or_envs_share_a_small_budgets_batch():
    sizes = {batch_size(resolved(steps=100_000, **more)) for more in ({"actors": 1}, {"actors": 4})}
    assert sizes == {batch_size(resolved(steps=100_000, actors=1, envs_per_actor=32))}


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_a_batch_of_thousands_of_envs_is_not_cut_into_hundreds_of_minibatches(algo):
    options = resolved(algo=algo, steps=1_000_000, actors=1, envs_per_actor=4096)
    assert batch_size(options) / options["minibatch_size"] <= 32


@pytest.mark.parametrize(("rollouts", "actors"), [(1, 1), (2, 2), (6, 3), (8, 4)])
def test_the_actors_share_the_rollouts_that_are_asked_for(monkeypatch, rollouts, actors):
    monkeypatch.setattr(hardware, "cpus", lambda: 16)
    assert resolved(steps=500_000, batch_rollouts=rollouts)["actors"] == actors


@pytest.mark.parametrize(("preset", "algo"), [("acrobot", "impala"), ("cartpole", "ppo"), ("pendulum", "sac")])
def test_what_was_tuned_for_a_presets_algorithm_is_not_given_to_another(preset, algo):
    own, other = loading.gather(preset, {}), loading.gather(preset, {"algo": algo})
    assert own["activation"] == "tanh" and "activation" not in other
    assert loading.gather(preset, {"algo": own["algo"], "activation": "elu"})["activation"] == "elu"
    assert resolve(other | {"device": "cpu"}, "train")[0].algorithm.algo == algo


def test_an_algorithm_with_replay_has_a_fixed_discount_and_keeps_its_own():
    class Replaying(Algorithm):
        feed = ReplayFeed

    class Short(Replaying):
        defaults = {"gamma": 0.9}

    assert registry.defaults(Replaying, Task())["gamma"] == 0.99
    assert registry.defaults(Short, Task(), {"hindsight": True})["gamma"] == 0.9


@pytest.mark.parametrize("algo", ["auto", "impala", "dqn"])
def test_a_resume_with_a_larger_budget_keeps_the_settings_that_it_had(train, algo):
    run = train(env=toys.Toy, algo=algo, steps=64, test_episodes=0, threads=1).run_dir
    before = checkpoint(run)["options"]
    assert main(["resume", str(run), "--steps", "100M", "--max-seconds", "0.01"]) == 0
    after = checkpoint(run)["options"]
    assert {name for name in before if before[name] != after[name]} == {"steps", "max_seconds"}


@pytest.mark.parametrize(("length", "gamma"), [(3, 0.99), (100, 0.99), (500, 0.998), (1000, 0.999), (10**6, 0.999)])
def test_the_discount_looks_about_one_episode_ahead(length, gamma):
    horizon = Horizon(registry.provisional({"env": toys.Toy}, Task()), lambda sums: sums)
    assert horizon.gamma == 0.99
    horizon.observe(SimpleNamespace(timing={}, episodes={"length": np.array([length - 1, length + 1])}))
    assert horizon.gamma == pytest.approx(gamma)


@pytest.mark.parametrize("fast", [True, False])
def test_an_update_uses_the_discount_that_was_found(fast):
    def value_loss(**options):
        plan = plan_for(env=partial(toys.Toy, 500), algo="a2c", rollout_length=500, fast=fast, novelty=0, **options)
        return float(trainer_for(plan).update(rollouts_of(plan)[0], 0.0).metrics["loss/value"])

    assert value_loss() == pytest.approx(value_loss(gamma=0.998)) != value_loss(gamma=0.99)


def test_a_resume_goes_on_with_the_discount_that_was_found(train):
    options = {"algo": "a2c", "envs_per_actor": 1, "rollout_length": 50, "test_episodes": 0, "threads": 1}
    run = train(env=toys.Toy, env_kwargs={"length": 500}, steps=550, **options).run_dir
    assert main(["resume", str(run), "--steps", "600"]) == 0
    assert metrics(run)[-1]["schedule/gamma"] == pytest.approx(0.998)


@pytest.mark.parametrize(("truncates", "pessimism"), [(True, 0.0), (False, 0.5)])
def test_sac_is_cautious_only_where_an_episode_can_terminate(truncates, pessimism):
    plan = plan_for(env=partial(toys.Steered, truncates=truncates), algo="sac", replay_start=1, hidden=[4])
    trainer, later = trainer_for(plan), trainer_for(plan)
    trainer.update(rollouts_of(plan)[0], 0.0)
    later.algorithm.load_state_dict(trainer.algorithm.state_dict())
    assert trainer.algorithm.pessimism == later.algorithm.pessimism == pessimism


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_new_core_still_holds_something_of_a_cue_forty_steps_later(kind):
    torch.manual_seed(0)
    plan = plan_for(env=partial(toys.Sampled, spaces.Box(-1, 1, (3,))), core=kind, core_size=32)
    core = next(part for part in trainer_for(plan).policy.modules() if isinstance(part, Core))
    inputs = torch.zeros(41, 2, core.rnn.input_size)
    inputs[0, 0], inputs[0, 1] = 1, -1
    with torch.no_grad():
        outputs = core(inputs.flatten(0, 1), torch.zeros(2, core.state_size), None)[0].view(41, 2, -1)
    difference = (outputs[:, 0] - outputs[:, 1]).norm(dim=1)
    assert difference[-1] > 0.002 * difference[0]
