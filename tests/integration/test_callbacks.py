import threading
from functools import partial

import pytest

from actorlearner import UsageError
from actorlearner.runs import checkpoints
from tests.commands import checkpoint, metrics, summary

TINY = {"env": "tests.toys:Toy", "envs_per_actor": 4, "rollout_length": 8, "report_seconds": 1e-6}


def test_callbacks_get_each_row_and_only_false_stops(train):
    rows, threads = [], set()
    others = [lambda row: row.clear(), lambda row: threads.add(threading.current_thread()) or 0]
    result = train(**TINY, steps=160, callbacks=[*others, rows.append])
    assert result.stop_reason == "steps"
    assert rows == metrics(result.run_dir) and len(rows) == 5
    assert threads == {threading.main_thread()}
    assert "\ncallbacks" not in (result.run_dir / "config.toml").read_text()


@pytest.mark.parametrize("learners", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_false_stops_the_run_at_that_report(train, learners):
    result = train(**TINY, learners=learners, callbacks=lambda row: row["env_steps"] < 128)
    assert (result.stop_reason, result.env_steps) == ("callback", 128)
    assert checkpoint(result.run_dir)["run"]["env_steps"] == 128


@pytest.mark.parametrize("learners", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_exception_saves_the_run_and_comes_out_unchanged(train, tmp_path, learners):
    pruned = KeyError("pruned")

    def prune(row):
        raise pruned

    with pytest.raises(KeyError) as caught:
        train(**TINY, learners=learners, callbacks=prune, run_dir=tmp_path / "run")
    assert caught.value is pruned
    assert summary(tmp_path / "run")["env_steps"] == checkpoint(tmp_path / "run")["run"]["env_steps"] > 0


@pytest.mark.parametrize("options", [{"callbacks": [3]}, {"callbacks": print, "launcher": "slurm"}])
def test_callbacks_that_cannot_be_called_are_refused(train, options):
    with pytest.raises(UsageError, match="callbacks"):
        train(**TINY, **options)


def test_the_best_checkpoint_is_the_one_that_the_newest_names(train):
    run = train(**TINY, steps=64, checkpoint_epoch=32).run_dir
    first, last = checkpoints.listed(run).values()
    checkpoints.write(last, checkpoint(run) | {"kept": {"best": {"step": 32}}})
    assert [checkpoints.chosen(run, best)[0] for best in (True, False)] == [first, last]
    assert checkpoints.chosen(run, True)[1]["run"]["env_steps"] == 32
    checkpoints.write(last, checkpoint(run) | {"kept": {"best": None}})
    with pytest.raises(UsageError, match="no best checkpoint"):
        checkpoints.chosen(run, True)


def test_a_parameter_named_run_that_has_a_value_keeps_it(train):
    seen = []

    def log(report, run):
        seen.append(run)

    callbacks = [
        partial(log, run="bound"),
        lambda report, run="default": seen.append(run),
        lambda run: log(0, type(run)),
    ]
    train(**TINY, steps=1, callbacks=callbacks)
    assert seen == ["bound", "default", dict]
