import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import actorlearner
from actorlearner import UsageError, cli
from actorlearner.envs import calls
from actorlearner.runs import checkpoints
from actorlearner.tools.report import records, tables
from tests import toys
from tests.commands import metrics, same_weights

SMALL = {
    "env": "tests.toys:Levels",
    "envs_per_actor": 4,
    "rollout_length": 8,
    "report_steps": 32,
    "hidden": [4],
}


def raise_twice(report, run):
    if report["updates"] == 1:
        run.call_envs("raise_level", 1)
        run.call_envs("raise_level", by=np.int64(2))


@pytest.mark.parametrize(
    ("options", "delay"),
    [
        ({"wrappers": [gym.Wrapper]}, 0),
        ({"double_buffer": True}, 0),
        ({"env_backend": "process", "env_workers": 2}, 0),
        ({"actors": 1, "lag": 1}, 2),
        pytest.param({"learners": 2}, 0, marks=pytest.mark.slow),
    ],
)
def test_every_env_gets_each_call_once_at_a_known_batch(train, options, delay):
    run = train(**SMALL | options, steps=224 * options.get("learners", 1), callbacks=raise_twice).run_dir
    assert [row["reward/mean"] for row in metrics(run)] == [0] * (1 + delay) + [1.5] + [3] * (5 - delay)


@pytest.mark.parametrize("actors", [0, 1])
def test_a_resumed_run_has_the_calls_from_its_first_step(train, actors):
    run = train(**SMALL, steps=32, callbacks=raise_twice).run_dir
    train(**SMALL, steps=96, actors=actors, run_dir=run, resume_if_exists=True)
    assert [row["reward/mean"] for row in metrics(run)] == [0, 3, 3]


@pytest.mark.parametrize("name", ["rise_level", "level"])
def test_a_call_of_no_method_ends_the_run_and_does_not_spoil_its_resumption(train, tmp_path, messages, name):
    options = SMALL | {"steps": 96, "run_dir": tmp_path / "run", "resume_if_exists": True}
    with pytest.raises(UsageError, match=f"has a method '{name}'"):
        train(**options, callbacks=lambda report, run: run.call_envs(name, 1))
    assert train(**options).env_steps == 96
    assert any("failed, and is left out" in line for line in messages)


def test_arguments_keep_their_types_and_objects_are_refused():
    given = ((1, 2), {3: None}, float("inf"), np.arange(2, dtype=np.int8))
    (*args, array), kwargs = calls._arguments(calls.encode("m", given, {"method": "x"}))
    assert (tuple(args), array.dtype, kwargs) == (given[:3], np.int8, {"method": "x"})
    for thing in (print, object()):
        with pytest.raises(UsageError, match="cannot be sent"):
            calls.encode("m", [[thing]], {})


def test_a_callback_logs_saves_and_uses_the_policy(train):
    saved = {}

    def watch(report, run):
        run.log("mine/steps", torch.tensor(report["env_steps"]))
        run.log("mine/note", "text")
        run.log("mine/picture", np.zeros((3, 5, 6)))
        saved[run.save()] = run.policy

    run = train(**SMALL, steps=96, keep_checkpoints=1, lr=0.1, callbacks=watch).run_dir
    assert [row["mine/steps"] for row in metrics(run)] == [32, 64, 96]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(each.step, each.width) for each in board.Images("mine/picture")] == [(32, 6), (64, 6), (96, 6)]
    assert len(board.Tensors("mine/note/text_summary")) == len(saved) == 3
    for path, policy in saved.items():
        assert torch.equal(actorlearner.load_policy(path).network.output.weight, policy.network.output.weight)


def test_a_figure_is_logged_as_an_image(train):
    figure = pytest.importorskip("matplotlib.figure").Figure((1, 1), dpi=20)
    run = train(**SMALL, steps=32, callbacks=lambda report, run: run.log("plot", figure)).run_dir
    assert EventAccumulator(str(run / "tensorboard")).Reload().Images("plot")[0].height == 20


@pytest.mark.parametrize(("name", "value"), [("env_steps", 1), ("x", [1, 2]), ("x", None), ("x", np.full((2, 2), 2.0))])
def test_what_cannot_be_logged_is_refused(train, name, value):
    with pytest.raises(UsageError, match=r"run\.log"):
        train(**SMALL, steps=32, callbacks=lambda report, run: run.log(name, value))


@pytest.mark.parametrize(("answer", "steps"), [(np.False_, 32), (torch.tensor(False), 32), (np.True_, 64), (None, 64)])
def test_any_kind_of_false_stops(train, answer, steps):
    assert train(**SMALL, steps=64, callbacks=lambda report: answer).env_steps == steps


def test_reports_by_steps_ignore_the_clock_and_callbacks_change_no_weights(train):
    options = SMALL | {"report_steps": 100, "steps": 320, "checkpoint_seconds": 1e-6, "env": toys.Cue}
    first, second = train(**options), train(**options, callbacks=lambda report, run: run.policy)
    assert [row["env_steps"] for row in metrics(first.run_dir)] == [128, 224, 320]
    assert same_weights(first.run_dir, second.run_dir)


def test_a_short_run_has_a_curve(train):
    run = train(env=toys.Slow, env_kwargs={"seconds": 0.03}, envs_per_actor=1, rollout_length=2, steps=16).run_dir
    assert len(metrics(run)) >= 3


def test_the_best_policy_is_the_best_on_the_env_of_evaluations(train, capsys):
    options = SMALL | {"env": "tests.toys:Opposed", "eval_env_kwargs": {"wanted": 0}, "lr": 0.005}
    options |= {"eval_every": 32, "eval_episodes": 200, "eval_stochastic": True, "test_episodes": 40}
    scores = {}

    def note(report):
        if "eval/return" in report:
            scores[report["eval/env_steps"]] = report["eval/return"]
            assert report["eval/success_rate"] == report["eval/return"]
        return min(scores.values(), default=1) > 0.1

    result = train(**options, steps=10**9, callbacks=note)
    assert scores[32] > 0.3 > min(scores.values())
    assert result.test["success_rate"] == result.test["mean_return"] > 0.3
    best, checkpoint = checkpoints.chosen(result.run_dir, True)
    assert result.best_checkpoint == best.name
    assert scores[checkpoint["run"]["env_steps"]] == max(scores.values())
    assert metrics(result.run_dir)[0]["info/is_success"] == metrics(result.run_dir)[0]["episode/return"]
    assert tables.row([records.read(result.run_dir, "")])["Success rate"] == f"{result.test['success_rate']:.0%}"
    for flags, wanted in [(["--no-best"], 0), (["--no-best", "--env-kwargs", "wanted=1"], 1)]:
        capsys.readouterr()
        assert cli.main(["eval", str(result.run_dir), "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["mean_return"] == wanted


def test_an_evaluation_env_with_other_spaces_is_refused_at_the_start(train):
    with pytest.raises(UsageError, match="the env of evaluations has"):
        train(**SMALL, eval_env="CartPole-v1", test_episodes=1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_steps": 128}, "rollout_length"),
        ({"total_timesteps": 5, "learning_rate": 1e-3}, "(?s)is steps.*is lr"),
        ({"policy_kwargs": {"net_arch": [8]}}, "hidden"),
        ({"policy": "MlpPolicy"}, "is not needed"),
    ],
)
def test_stable_baselines3_names_get_ours(train, theirs, ours):
    with pytest.raises(UsageError, match=ours):
        train(env=toys.Toy, **theirs)


def test_an_unknown_flag_is_named(capsys):
    assert cli.main(["train", "--env", "CartPole-v1", "--n-steps", "128"]) == 2
    assert "unknown option --n-steps. That is Stable-Baselines3's name; here it is --roll" in capsys.readouterr().err


def test_a_callback_with_an_unknown_parameter_is_refused_before_the_start(train):
    with pytest.raises(UsageError, match="a parameter `run`, not `context`"):
        train(env="CartPole-v1", callbacks=lambda report, context: None)
