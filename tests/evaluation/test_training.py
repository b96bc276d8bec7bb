import io
import json
import signal

import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from actorlearner.cli import main
from tests.commands import alive, metrics, same_weights, summary, until
from tests.evaluation.drawn import Drawn

SMALL = {"envs_per_actor": 4, "rollout_length": 8, "steps": 128}
UNWELL = "tests.evaluation.drawn:Unwell"


@pytest.fixture(autouse=True)
def patience_with_a_busy_machine(monkeypatch):
    monkeypatch.setattr("actorlearner.launch.local.evaluator._LAST_WAIT", 120)


def board(run):
    return EventAccumulator(str(run / "tensorboard")).Reload()


@pytest.mark.parametrize("learners", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_scores_and_videos_reach_the_reports_the_summary_and_tensorboard(train, messages, learners):
    class OnTheSpot(Drawn):
        def reward(self, action):
            return 2.0

    rows, asked = [], {"eval_every": 64, "eval_episodes": 3, "eval_video": True, "learners": learners}
    result = train(env=OnTheSpot, **SMALL, **asked, callbacks=rows.append)
    assert rows == metrics(result.run_dir)
    assert [(row["eval/return"], row["eval/env_steps"]) for row in rows if "eval/return" in row][-1] == (10, 128)
    assert result.best_checkpoint == "step-128.pt"
    assert result.test == summary(result.run_dir)["test"]
    assert [result.test[key] for key in ("episodes", "mean_return", "interval")] == [3, 10, [10, 10]]
    assert messages[-1].startswith("test: mean return 10.00")
    events = board(result.run_dir)
    for kind, steps in (("eval", [64, 128]), ("test", [128])):
        assert [(point.step, point.value) for point in events.Scalars(f"{kind}/return")] == [(n, 10) for n in steps]
        assert Image.open(io.BytesIO(events.Images(f"{kind}/video")[0].encoded_image_string)).n_frames == 6


def test_evaluating_changes_nothing_and_the_test_is_what_eval_gives(train, capsys):
    plain = train(env="CartPole-v1", **SMALL, lag=0)
    scored = train(env="CartPole-v1", **SMALL, lag=0, eval_every=32, test_episodes=9)
    assert same_weights(plain.run_dir, scored.run_dir)
    assert "test" not in plain.summary
    capsys.readouterr()
    main(["eval", str(plain.run_dir), "--episodes", "9", "--json"])
    assert json.loads(capsys.readouterr().out)["returns"] == scored.test["returns"]

    table = board(plain.run_dir).PluginTagToContent("hparams")
    assert metadata.parse_session_start_info_plugin_data(table[metadata.SESSION_START_INFO_TAG]).hparams["steps"]
    heading = metadata.parse_experiment_plugin_data(table[metadata.EXPERIMENT_TAG])
    assert {"test/return", "episode/return"} <= {each.name.tag for each in heading.metric_infos}
    assert {each.name for each in heading.hparam_infos if each.differs} == {"env", "algo", "seed", "lr", "steps"}

    assert main(["resume", str(plain.run_dir), "--steps", "256", "--eval-every", "100"]) == 0
    assert metrics(plain.run_dir)[-1]["eval/env_steps"] == summary(plain.run_dir)["env_steps"]
    assert summary(plain.run_dir)["test"]["episodes"] == 10


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "ZeroDivisionError"),
        pytest.param("crash", "status 7", marks=pytest.mark.slow),
        pytest.param("block", "without a step", marks=pytest.mark.slow),
    ],
)
def test_an_evaluation_that_fails_harms_nothing(train, tmp_path, messages, fault, words):
    unwell = {"env": UNWELL, "env_kwargs": {"fault": fault, "folder": str(tmp_path)}}
    result = train(**unwell, **SMALL, eval_every=64, actor_timeout=1.5 if fault == "block" else 60)
    assert result.stop_reason == "steps" and "test" not in result.summary
    assert [words in line for line in messages].count(True) == 2  # the evaluation, and the test
    assert not any(psutil.pid_exists(int(path.name[4:])) for path in tmp_path.glob("pid-*"))


def test_there_is_no_test_after_an_error(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(env=Drawn, **SMALL, test_episodes=2, callbacks=lambda row: 1 / 0, run_dir=tmp_path / "run")
    assert "test" not in summary(tmp_path / "run")


@pytest.mark.parametrize(
    ("number", "asked"),
    [
        (signal.SIGKILL, "--steps 1G --eval-every 100"),
        pytest.param(signal.SIGTERM, "--steps 1G --eval-every 100", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "--steps 100 --test-episodes 2", marks=pytest.mark.slow),
    ],
)
def test_a_stuck_evaluation_ends_with_the_learner(commands, tmp_path, number, asked):
    line = f"train --env {UNWELL} --actors 0 --envs-per-actor 2 --run-dir run {asked} --env-kwargs fault=block folder=."
    learner = commands.start(line)
    until(lambda: list(tmp_path.glob("pid-*")), lambda: learner.output)
    family = learner.family()
    learner.send_signal(number)
    learner.ends(-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not alive(family), seconds=20)
    assert number == signal.SIGKILL or "test" not in summary(tmp_path / "run")


def test_a_final_policy_that_is_the_best_keeps_its_replay_buffer(train):
    replay = {"algo": "dqn", "replay_start": 32, "minibatch_size": 8, "save_replay": True}
    plain, scored = (train(env=Drawn, **SMALL, **replay, **asked) for asked in ({}, {"eval_every": 128}))
    assert scored.best_checkpoint == "step-128.pt"
    sizes = [(each.run_dir / "checkpoints/step-128.pt").stat().st_size for each in (plain, scored)]
    assert sizes[1] >= sizes[0]
