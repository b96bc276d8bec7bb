"""What a resumed run keeps of its keywords, its replay buffer and its opponents."""

import shutil
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from actorlearner import UsageError
from actorlearner.algorithms import registry
from actorlearner.cli import main
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import OPTIONS
from actorlearner.launch.opponents import load_opponent
from actorlearner.launch.plan import make_plan
from actorlearner.launch.request import Request
from tests import toys
from tests.commands import ROOT, checkpoint, summary, weights
from tests.games.toy_games import Nim
from tests.parts import plan_for, rollouts_of, trainer_for

SMALL = {"envs_per_actor": 4, "rollout_length": 8, "hidden": [8], "test_episodes": 0, "threads": 1}
DQN = SMALL | {"algo": "dqn", "minibatch_size": 8, "updates_per_step": 0.25}


class Paying(toys.Toy):
    def __init__(self, pay=1, length=10):
        super().__init__(length)
        self.pay = pay

    def reward(self, action):
        return float(self.pay)


def resume(run, line):
    assert main(["resume", str(run), *line.split()]) == 0
    return checkpoint(run)["options"]


def test_keywords_that_are_not_repeated_stay_with_their_env(train):
    run = train(env=Paying, env_kwargs={"pay": 10, "length": 5}, algo="a2c", steps=32, **SMALL).run_dir
    assert resume(run, "--steps 64 --env-kwargs pay=1")["env_kwargs"] == {"pay": 1, "length": 5}
    assert resume(run, "--steps 96 --env tests.toys:Toy --env-kwargs length=3")["env_kwargs"] == {"length": 3}
    assert resume(run, "--steps 128 --env-kwargs {}")["env_kwargs"] == {}


def test_a_resume_that_is_shorter_than_the_refilling_of_the_buffer_learns_in_its_second_half(train):
    run = train(env=Paying, replay_start=256, steps=320, **DQN).run_dir
    assert summary(run)["gradient_steps"] == 16
    resume(run, "--steps 480")  # five batches, of which the last two come after the middle
    assert summary(run)["gradient_steps"] == 16 + 16
    resume(run, "--steps 1120")  # a long one refills as much as ever
    assert summary(run)["gradient_steps"] == 32 + (640 - 256) / 4


class Crowd(toys.Toy):
    observation_space = spaces.Sequence(toys.box(2), stack=True)

    def observe(self):
        return np.full((self.t % 4 + 1, 2), self.t + 1, np.float32)


def test_a_saved_buffer_is_padded_when_there_may_be_more_entities(train):
    options = DQN | {"env": Crowd, "replay_start": 8, "replay_size": 200, "save_replay": True}
    plans = [plan_for(**options, max_entities=most) for most in (4, 8)]
    small, large = (trainer_for(plan).feed for plan in plans)
    small.batch(rollouts_of(plans[0])[0], 0)
    large.load_state_dict(small.state_dict())
    (before,), (after,) = (feed.buffer.observations(np.arange(30)).values() for feed in (small, large))
    assert before.any() and np.array_equal(after, np.pad(before, ((0, 0), (0, 4), (0, 0))))

    run = train(**options, max_entities=4, steps=32).run_dir
    assert resume(run, "--steps 64 --max-entities 8")["max_entities"] == 8
    assert summary(run)["gradient_steps"] == (64 - 8) / 4
    assert main(["resume", str(run), "--max-entities", "6"]) == 2


def test_a_run_keeps_the_opponent_that_it_began_with(train, tmp_path):
    options = SMALL | {"env": Nim, "algo": "a2c", "lr": 0.1, "lr_schedule": "constant"}
    first = train(**options, steps=64).run_dir
    began_with = weights(first)
    again = partial(train, **options, opponents=[first], run_dir=tmp_path / "second", resume_if_exists=True)
    second = again(steps=64).run_dir
    resume(first, "--steps 256")
    assert not all(torch.equal(began_with[name], each) for name, each in weights(first).items())
    assert f"league/win_rate/{first.name}" in again(steps=2000).league
    shutil.rmtree(first)
    (met,) = resume(second, "--steps 2100")["opponents"]
    held = load_opponent(met, {}).policies["main"].state_dict()
    assert all(torch.equal(held[name], each) for name, each in began_with.items())
    assert len(actorlearner.evaluate(second, episodes=2).returns) == 2


def test_a_run_keeps_what_auto_chose_whatever_the_new_budget(train):
    run = train(env=toys.Steered, steps=32, test_episodes=0, threads=1).run_dir
    before = checkpoint(run)["options"]
    after = resume(run, "--algo auto --steps 20M --max-seconds 0.001")
    assert before["algo"] == "ppo"  # where a new run of that budget would take APPO
    assert {name for name in before if before[name] != after[name]} == {"steps", "max_seconds"}


def test_a_default_that_follows_a_changed_option_changes_with_it(train):
    run = train(env=toys.Toy, algo="ppo", steps=32, **SMALL).run_dir
    assert resume(run, "--steps 64 --entropy-coef 0.003")["entropy_target"] == 0.5
    assert resume(run, "--steps 96 --entropy-coef 0")["entropy_target"] is None


@pytest.mark.parametrize(("algo", "env", "epsilon"), [("sac", toys.Steered, 0), ("dqn", toys.Toy, 0.05)])
def test_a_warm_start_keeps_its_algorithm_and_its_policy_fills_the_buffer(train, algo, env, epsilon):
    first = train(env=env, algo=algo, steps=32, **SMALL).run_dir
    plan = plan_for(env=env, warm_start=first)
    assert plan.config.algorithm.algo == algo
    assert trainer_for(plan).policy.epsilon.item() == pytest.approx(epsilon)


def test_the_policy_that_fills_the_buffer_stays_as_it_was(train):
    options = DQN | {"env": partial(toys.Sampled, toys.box(2)), "replay_start": 64}
    first = train(**options, steps=96).run_dir
    filled, learned = (train(**options, warm_start=first, steps=steps, seed=1).run_dir for steps in (64, 96))
    means = [weights(run)["inputs.0.mean"] for run in (first, filled, learned)]
    assert torch.equal(means[0], means[1]) and not torch.equal(means[0], means[2])


@pytest.mark.parametrize("side", ["observations", "actions"])
def test_a_warm_start_with_a_renamed_key_is_refused(train, side):
    def env(*keys):
        return partial(toys.Sampled, **{side: spaces.Dict(dict.fromkeys(keys, toys.box(1, low=-1, high=1)))})

    options = SMALL | {"algo": "a2c", "steps": 32}
    first = train(env=env("a", "b"), **options)
    assert train(env=env("a", "b"), warm_start=first, **options).env_steps == 32
    with pytest.raises(UsageError, match=r'trained with \w+\["a"\], \w+\["b"\], but this env has .*"c"'):
        train(env=env("c", "b"), warm_start=first, **options)


@pytest.mark.parametrize("name", ["format-1/dqn", "format-1/ppo", "format-2/ppo", "format-2/sac"])
def test_a_run_of_a_release_keeps_its_settings_with_a_larger_budget(tmp_path, name):
    shutil.copytree(ROOT / "tests/fixtures" / name, run := tmp_path / "run")
    with ExitStack() as stack:
        plan = make_plan(Request({"steps": 20_000_000}, resume=run), stack)[0]
    before, after = checkpoint(run)["options"], plain(plan.config.options())
    assert {name for name in before.keys() & after.keys() if before[name] != after[name]} == {"steps"}
    assert not (before.keys() - after.keys()) & (OPTIONS | registry.own_options(registry.find(after["algo"]))).keys()
    assert (after["stagger"], after["held_noise_steps"], after.get("entropy_target")) == (False, 0, None)


def test_a_config_with_the_first_input_rules_resumes_its_run_and_starts_no_other(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/ppo", run := tmp_path / "run")
    (config := run / "config.toml").write_text("input_rules = 1\n" + config.read_text())
    with pytest.raises(UsageError, match=r"input_rules = 1 is gone.*--warm-start"):
        actorlearner.train(config, run_dir=tmp_path / "new")
    more = {"steps": 160, "actors": 0, "lag": 0, "test_episodes": 0}
    assert actorlearner.train(config, run_dir=run, resume_if_exists=True, **more).env_steps >= 160
    assert "input_rules" not in config.read_text()
