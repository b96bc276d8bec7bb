"""Checkpoints, signals and resuming."""

import errno
import shutil
import signal
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actorlearner import RunFailed, UsageError, load_policy
from actorlearner.cli import main
from actorlearner.launch.plan import Plan
from actorlearner.runs import checkpoints
from tests import toys
from tests.commands import accounted_for, checkpoint, metrics, same_weights, summary, until, weights
from tests.envs.test_spaces import REPLAY
from tests.integration.test_inproc import scalars
from tests.parts import plan_for, rollouts_of, trainer_for, update

SMALL = {"env": "tests.toys:Counting", "envs_per_actor": 4, "rollout_length": 8, "steps": 320}
OFTEN = {"checkpoint_epoch": 64, "report_seconds": 1e-6}


def resume(run, line=""):
    return main(["resume", str(run), *line.split()])


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "impala", "optimiser": "rmsprop"},
        {"algo": "ppo", "minibatch_size": 8, "precision": "fp16"},
        {"algo": "dqn", **REPLAY, "prioritised": True, "save_replay": True, "target_period": 3},
        {"algo": "sac", **REPLAY, "save_replay": True, "env": "Pendulum-v1", "hidden": [8], "updates_per_step": 0.1},
    ],
)
def test_a_reloaded_learner_updates_as_the_original_does(tmp_path, options):
    plan = plan_for(**{"env": toys.Counting, "normalise_rewards": False} | options)
    original, rollouts = trainer_for(plan), rollouts_of(plan, count=4)
    for rollout in rollouts[:3]:
        update(original, rollout)
        original.policy.observe(rollout, original.group.all_reduce_sum)
    checkpoints.write(tmp_path / "saved.pt", {"options": {}, "run": {}, "policies": {"main": original.state_dict()}})
    saved = checkpoints.read(tmp_path / "saved.pt")
    copy = trainer_for(Plan(plan.config, plan.policy_spaces, "train", checkpoint=saved))
    copy.load_state_dict(saved["policies"]["main"])
    for learner in (original, copy):
        update(learner, rollouts[3])

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return (
            [plain(item) for item in value]
            if isinstance(value, list)
            else value.tolist()
            if torch.is_tensor(value)
            else value
        )

    assert plain(copy.state_dict()) == plain(original.state_dict())


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGUSR1))],
)
def test_a_signal_saves_and_the_same_command_goes_on(commands, tmp_path, number):
    line = "train --env tests.toys:Slow --env-kwargs seconds=0.002 --envs-per-actor 4 --rollout-length 8 --steps 1920"
    line, run = f"{line} --lr 0.01 --report-seconds 0.01 --run-dir run --resume-if-exists", tmp_path / "run"
    command = commands.start(line)
    until(lambda: metrics(run))
    command.send_signal(number)
    command.ends(128 + number)
    first = summary(run)
    assert (first["stop_reason"], first["env_steps"]) == ("signal", checkpoint(run)["run"]["env_steps"])
    assert f"at step {first['env_steps']:,}" in commands.run(line)
    rows, steps = metrics(run), [row["env_steps"] for row in metrics(run)]
    assert steps == sorted(set(steps)) == [event.step for event in scalars(run).Scalars("schedule/lr")]
    assert [row["schedule/lr"] for row in rows] == pytest.approx([0.01 * (1 - (step - 32) / 1920) for step in steps])
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    assert summary(run)["env_steps"] == 1920
    assert accounted_for(summary(run))


def test_a_second_signal_exits_at_once(commands, tmp_path):
    command = commands.start("train --env tests.toys:Faulty --env-kwargs fault=block marker=stuck --actors 0")
    until((tmp_path / "stuck").exists)
    command.send_signal(signal.SIGINT)
    command.says("saving and stopping")
    until(lambda: command.send_signal(signal.SIGINT) or command.poll() is not None, seconds=10)
    command.ends(130)


def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(train, messages):
    run = train(**SMALL, **OFTEN).run_dir
    *_, earlier, newest = paths = list(checkpoints.listed(run).values())
    assert all(torch.load(path, weights_only=True)["format"] == checkpoints.FORMAT for path in paths)
    newest.write_bytes(newest.read_bytes()[: newest.stat().st_size // 2])
    assert resume(run) == 0
    assert any("step-320.pt is damaged" in line for line in messages)
    assert any(f"resuming from {earlier}" in line for line in messages)
    assert [row["env_steps"] for row in metrics(run)] == list(range(32, 321, 32))
    assert [event.step for event in scalars(run).Scalars("loss/total")] == list(range(32, 321, 32))
    for path in paths:
        path.write_bytes(b"")
    with pytest.raises(UsageError, match=r"every checkpoint .* is damaged"):
        train(**SMALL, run_dir=run, resume_if_exists=True)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "whole.pt"
    policies = {"main": trainer_for(plan_for(env=toys.Toy, hidden=[4])).state_dict()}
    checkpoints.write(path, {"options": {}, "run": {}, "policies": policies})
    return path


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255), st.booleans())
def test_any_damage_to_a_checkpoint_is_found_or_harmless(whole, where, flip, cut):
    data, damaged = bytearray(whole.read_bytes()), whole.with_name("damaged.pt")
    place = int(where * len(data))
    data[place] ^= flip
    damaged.write_bytes(data[:place] if cut else data)
    try:
        found = checkpoints.read(damaged)
    except checkpoints.Damaged:
        return
    assert place >= len(data) - 73  # only the checksum itself was hit
    assert repr(found) == repr(checkpoints.read(whole))


def test_a_changed_budget_applies_and_a_changed_width_is_refused(train, messages, capsys):
    run = train(**SMALL).run_dir
    assert resume(run, "--steps 640 --lr 1e-4") == 0
    assert {"--steps changes from 320 to 640", "--lr changes from 0.002 to 0.0001"} <= set(messages)
    assert (summary(run)["env_steps"], summary(run)["updates"], summary(run)["episodes"]) == (640, 20, 128)
    assert resume(run, "--hidden 32") == 2
    assert "--hidden cannot change on resume" in capsys.readouterr().err
    assert summary(run)["env_steps"] == 640


def test_actors_of_a_resumed_run_start_with_the_saved_statistics(train):
    env = partial(toys.Sampled, toys.box(2, low=100, high=101), score=float)
    options = SMALL | {"env": env, "lag": 0, "lr": 0.05, "report_seconds": 1e-6}
    run = train(**options, actors=1).run_dir
    train(**options | {"steps": 416}, actors=3, run_dir=run, resume_if_exists=True)
    assert metrics(run)[-1]["learner/behaviour_kl"] < 1e-6
    assert load_policy(run).inputs[0].moments.count == 416


@pytest.mark.parametrize("saved", [True, False])
def test_dqn_goes_on_with_its_buffer_or_warms_up_again(train, saved):
    options = {"algo": "dqn", **REPLAY, "replay_start": 128, "prioritised": True, "epsilon_fraction": 1, **OFTEN}
    run = train(**SMALL, **options, updates_per_step=1 / 16, save_replay=saved).run_dir
    assert resume(run, "--steps 640") == 0
    rows = metrics(run)
    assert np.diff([row["updates"] for row in rows[9:]]).tolist() == ([2] * 10 if saved else [0] * 4 + [2] * 6)
    assert rows[-1]["replay/transitions"] == (640 if saved else 320)
    assert rows[10]["schedule/epsilon"] == pytest.approx(0.51)


def test_the_last_few_the_best_and_one_for_each_epoch_are_kept(train):
    class Fading(toys.Counting):
        def reward(self, action):
            return -self.episode

    options = {"checkpoint_epoch": 640, "keep_checkpoints": 2, "checkpoint_seconds": 1e-6}
    result = train(**SMALL | {"env": Fading, "steps": 1600}, **options)
    steps = list(checkpoints.listed(result.run_dir))
    assert {32, 640, 1280, 1600} <= set(steps)
    assert len(steps) <= 5
    assert summary(result.run_dir)["best_checkpoint"] == "step-32.pt"


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_whole(train, monkeypatch, messages):
    run = train(**SMALL, **OFTEN).run_dir
    before = sorted((run / "checkpoints").iterdir())

    def fill(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill)
    with pytest.raises(RunFailed, match="No space left"):
        train(steps=640, run_dir=run, resume_if_exists=True)
    assert any("No space left" in line and "The run goes on" in line for line in messages)
    assert sorted((run / "checkpoints").iterdir()) == before
    assert checkpoint(run)["run"]["env_steps"] == 320


def test_a_run_folder_is_never_overwritten_or_shared(commands, tmp_path, capsys):
    command = commands.start("train --env tests.toys:Toy --actors 0 --steps 1G --run-dir run")
    until(lambda: metrics(tmp_path / "run"))
    assert resume(tmp_path / "run") == 2
    assert "another learner is using" in capsys.readouterr().err
    command.terminate()
    command.ends(143)
    assert main(["train", "cartpole", "--run-dir", str(tmp_path / "run")]) == 2
    assert "already holds a run" in capsys.readouterr().err


def test_a_warm_start_takes_the_weights_and_nothing_else(train):
    first = train(**SMALL).run_dir
    second = train(**SMALL | {"steps": 32}, warm_start=first, lr=0, seed=5)
    assert second.env_steps == 32
    assert torch.equal(weights(second.run_dir)["network.output.weight"], weights(first)["network.output.weight"])
    with pytest.raises(UsageError, match="does not fit"):
        train(**SMALL, warm_start=first, hidden=[3])


def test_a_moved_run_resumes_as_the_original(train, tmp_path):
    run = train(**SMALL, lag=0).run_dir
    moved = shutil.copytree(run, tmp_path / "my runs" / "café")
    assert resume(run, "--steps 640") == resume(moved, "--steps 640") == 0
    assert same_weights(run, moved)


def test_the_epoch_on_which_a_run_stopped_is_kept(train):
    run = train(**SMALL | {"steps": 64}, checkpoint_epoch=32, keep_checkpoints=1).run_dir
    assert resume(run, "--steps 128") == 0
    assert list(checkpoints.listed(run)) == [32, 64, 96, 128]


def test_metrics_go_on_after_the_disk_was_briefly_full(commands, tmp_path):
    run = tmp_path / "run"
    command = commands.start(
        "train --env tests.toys:Toy --actors 0 --steps 1G --report-seconds 0.05 --run-dir run",
        prefix=["sh", "-c", 'trap "" XFSZ; exec "$@" >/dev/null 2>&1', "sh"],
    )
    until(lambda: len(metrics(run)) > 3)
    process, size = psutil.Process(command.pid), (run / "metrics.jsonl").stat().st_size
    process.rlimit(psutil.RLIMIT_FSIZE, (size + 2000, psutil.RLIM_INFINITY))
    time.sleep(1)
    rows = len(metrics(run))
    process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
    until(lambda: len(metrics(run)) > rows)
    command.terminate()
    command.ends(143)
    assert scalars(run).Scalars("loss/total")[-1].step == metrics(run)[-1]["env_steps"] == summary(run)["env_steps"]
