"""Actors that die, stick, crawl or flood, as real processes."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from actorlearner import RunFailed
from actorlearner.algorithms import IMPALA
from tests import toys
from tests.commands import accounted_for, actor_pids, alive, free_port, metrics, summary, until

SMALL = {"envs_per_actor": 2, "rollout_length": 8, "steps": 640}
ENDLESS = "train --env tests.toys:Toy --envs-per-actor 4 --steps 1G --report-seconds 0.1 --run-dir run"


@pytest.mark.parametrize(
    ("fault", "named"), [("block", "was stuck"), ("crash", "exited with status 7"), ("raise", "the simulator broke")]
)
def test_a_failed_actor_is_named_replaced_and_counted(train, tmp_path, messages, fault, named):
    env = partial(toys.Faulty, fault, marker=tmp_path / "once", victim=1)
    result = train(env=env, actors=2, lag=1, actor_timeout=2, **SMALL)
    assert (result.stop_reason, result.actor_restarts) == ("steps", 1)
    assert any(line.startswith("actor 1") and named in line for line in messages)
    assert accounted_for(result.summary)


@pytest.mark.slow
def test_the_last_actor_is_replaced_when_it_is_killed(commands, tmp_path):
    command, run = commands.start(f"{ENDLESS} --actors 1"), tmp_path / "run"
    until(lambda: metrics(run))
    os.kill(actor_pids(run)[0], signal.SIGKILL)
    command.says("killed by SIGKILL")
    steps = until(lambda: [row["env_steps"] for row in metrics(run) if row["actor_restarts"]])[0]
    until(lambda: metrics(run)[-1]["env_steps"] > steps + 1000)
    command.terminate()
    command.ends(143)
    assert summary(run)["actor_restarts"] == 1


def test_an_env_that_always_raises_ends_the_run_with_its_traceback(commands, tmp_path):
    said = commands.run("train --env tests.toys:BrokenReset --actors 2 --run-dir run", status=1)
    assert 'raise ArithmeticError("the simulator will not start")' in said
    assert "5 times in a row" in said
    assert summary(tmp_path / "run")["stop_reason"] == "error"


def test_an_env_that_keeps_failing_leaves_a_checkpoint(train, tmp_path):
    with pytest.raises(RunFailed, match="the simulator broke"):
        train(env=partial(toys.Faulty, at=20), actors=1, run_dir=tmp_path, **SMALL)
    assert (tmp_path / "checkpoints" / f"step-{summary(tmp_path)['env_steps']}.pt").exists()


@pytest.mark.parametrize("options", [{}, {"double_buffer": True}])
def test_a_slow_env_is_not_a_dead_one(train, options):
    result = train(env=toys.Slow, actors=1, actor_timeout=2, envs_per_actor=2, rollout_length=14, steps=28, **options)
    assert (result.stop_reason, result.actor_restarts) == ("steps", 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_learner(commands, tmp_path, tmp_path_factory, number):
    private, port = tmp_path_factory.mktemp("t"), free_port()
    options = f"--actors 2 --env-backend process --env-workers 2 --bind tcp://127.0.0.1:{port}"
    command = commands.start(f"{ENDLESS} {options}", TMPDIR=str(private))
    until(lambda: metrics(tmp_path / "run"))
    family = command.family()
    mapped = {entry.path for process in family for entry in process.memory_maps() if entry.path.startswith("/dev/shm")}
    command.send_signal(number)
    command.ends(-9 if number == signal.SIGKILL else 130)
    until(lambda: not alive(family), lambda: f"the end of {alive(family)}", 20)
    assert len(family) >= 6
    assert not list(private.iterdir())
    assert not [path for path in mapped if Path(path).exists()]
    commands.run(f"train --env tests.toys:Toy --steps 1 --bind tcp://127.0.0.1:{port}")


@pytest.mark.parametrize("options", [{"actors": 0, "envs_per_actor": 4}, {"actors": 2, "envs_per_actor": 2, "lag": 0}])
def test_envs_are_closed(train, tmp_path, options):
    train(env=partial(toys.Closing, tmp_path), steps=200, **options)
    assert len(list(tmp_path.glob("closed-*"))) == 4


@pytest.mark.slow
def test_a_close_that_never_returns_is_cut_off(commands, tmp_path):
    commands.run("train --env tests.toys:Closing --env-kwargs folder=. seconds=1e6 --steps 100 --run-dir run")
    assert summary(tmp_path / "run")["stop_reason"] == "steps"


@pytest.mark.slow
def test_a_slow_learner_makes_actors_wait_and_memory_levels_off(train):
    sizes = []

    class Sleepy(IMPALA):
        def update(self, batch, progress):
            time.sleep(0.03)
            sizes.append(sum(each.memory_info().rss for each in [psutil.Process(), *psutil.Process().children(True)]))
            return {}

    options = {"envs_per_actor": 8, "rollout_length": 8, "credits": 2, "encoder": "mlp", "hidden": [2]}
    result = train(env=toys.Large, algo=Sleepy, actors=2, steps=6400, **options)
    assert result.rollouts["queued"] <= 5
    assert result.rollouts["dropped"] == 0
    assert max(sizes[50:]) - max(sizes[:50]) < 100e6  # the second half's rollouts hold 360 MB


@pytest.mark.slow
def test_large_rollouts_need_no_shared_memory(train):
    def make():
        from multiprocessing import shared_memory

        shared_memory.SharedMemory = None
        return toys.Large()

    options = {
        "envs_per_actor": 32,
        "rollout_length": 20,
        "encoder": "mlp",
        "hidden": [2],
        "normalise_observations": False,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("multiprocessing.shared_memory.SharedMemory", None)
        assert train(env=make, actors=1, steps=1280, **options).env_steps == 1280
