"""What a run's limits, callbacks and buffer do across a resume, and what it leaves of the caller's generators."""

import random
import zipfile

import numpy as np
import pytest
import torch

import actorlearner
from actorlearner.cli import main
from actorlearner.config.schema import RunConfig
from actorlearner.learner.progress import START, Decision, Progress, Vote
from actorlearner.runs import checkpoints
from tests import toys
from tests.commands import checkpoint, metrics, same_weights, summary

SMALL = {"env": "tests.toys:Toy", "algo": "impala", "envs_per_actor": 4, "rollout_length": 8, "threads": 1}


def fraction_after(taken, seconds, **limits):
    progress = Progress(RunConfig(**limits), None, lambda: 0)
    progress.add(Decision([Vote(0, False, seconds, taken), Vote(0, False, 1e9, 0)], []))
    return progress.fraction


def test_schedules_follow_the_nearer_limit_by_the_clock_of_rank_0():
    assert fraction_after(100, 51, steps=10**9, max_seconds=100) == pytest.approx(0.5)
    assert fraction_after(800, 51, steps=1000, max_seconds=100) == 0.8
    assert fraction_after(800, 51, steps=1000) == 0.8
    assert fraction_after(1, 1, steps=1000, max_seconds=100) == 0.001  # a slow start changes nothing
    assert Progress(
        RunConfig(steps=10**9, max_seconds=200), START | {"seconds": 102}, lambda: 0
    ).fraction == pytest.approx(0.5)


def test_a_run_that_ends_by_the_clock_ends_its_schedules_and_needs_more_time_to_go_on(train, messages):
    options = SMALL | {"algo": "dqn", "replay_start": 32, "minibatch_size": 8, "epsilon_end": 0.05, "lr": 1e-3}
    result = train(**options, epsilon_fraction=0.1, lr_schedule="linear", steps=10**9, max_seconds=0.5)
    last = metrics(result.run_dir)[-1]
    assert last["schedule/epsilon"] == pytest.approx(0.05) and last["schedule/lr"] < 5e-4
    assert main(["resume", str(result.run_dir)]) == 0
    assert summary(result.run_dir)["env_steps"] == result.env_steps
    assert any("raise --max-seconds" in line for line in messages)


class DrawsFromAll(toys.Toy):
    def reward(self, action):
        return random.random() + np.random.rand() + float(torch.rand(()))


def test_the_callers_generators_are_left_alone_and_do_not_reach_the_run(train):
    def draws_after(seed, work):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        work()
        return random.random(), np.random.rand(), float(torch.rand(()))

    def work():
        options = SMALL | {"env": DrawsFromAll}
        runs.append(run := train(**options, steps=32).run_dir)
        train(**options, steps=64, run_dir=run, resume_if_exists=True)
        actorlearner.evaluate(actorlearner.load_policy(run), DrawsFromAll, 2)
        actorlearner.make_policy(**options)

    runs = []
    for seed in (1, 2):
        assert draws_after(seed, work) == draws_after(seed, lambda: None)
    assert same_weights(*runs)


def log_a_number(report, run):
    run.log("mine", 7)


def test_callbacks_come_back_or_are_named(train, messages):
    run = train(**SMALL, steps=32, callbacks=[log_a_number, lambda report: None]).run_dir
    assert main(["resume", str(run), "--steps", "64"]) == 0
    assert [(row["env_steps"], row["mine"]) for row in metrics(run)] == [(32, 7), (64, 7)]
    assert sum("without its callback" in line and "<lambda>" in line for line in messages) == 1
    train(**SMALL, steps=96, run_dir=run, resume_if_exists=True, callbacks=[])
    assert "mine" not in metrics(run)[-1]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("in whatever words")])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_lack_of_memory_is_not_taken_for_damage(train, monkeypatch, capsys, error, saved_again):
    run = train(**SMALL, steps=64, checkpoint_epoch=32).run_dir
    before, load = checkpoints.listed(run), torch.load
    if saved_again:  # by a user, without our checksum
        torch.save(checkpoint(run), before[64])

    def fail_once(*args, **kwargs):
        monkeypatch.setattr(torch, "load", load)
        raise error

    monkeypatch.setattr(torch, "load", fail_once)
    assert main(["resume", str(run), "--steps", "96"]) == 1
    assert type(error).__name__ in capsys.readouterr().err
    assert checkpoints.listed(run) == before


def test_an_archive_or_tensors_of_another_program_are_no_checkpoint(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", "{}")
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    for path in tmp_path.glob("model.*"):
        with pytest.raises(checkpoints.Damaged, match="is no checkpoint"):
            checkpoints.read(path)


def test_a_resume_from_a_best_checkpoint_has_the_newest_saved_buffer(train):
    run = train(**SMALL | {"algo": "dqn"}, replay_start=32, minibatch_size=8, save_replay=True, steps=320).run_dir
    state = checkpoint(run)
    del state["policies"]["main"]["feed"]["buffer"]
    state["run"]["env_steps"] = 352
    checkpoints.write(run / "checkpoints/step-352.pt", state)
    held = metrics(run)[-1]["replay/transitions"]
    assert main(["resume", str(run), "--steps", "384"]) == 0
    assert metrics(run)[-1]["replay/transitions"] == held + 32
