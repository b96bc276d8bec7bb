import math
import os
import signal
import tomllib
from functools import partial

import pytest

from actorlearner.algorithms import A2C
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import complete, gather
from actorlearner.launch.resolve import resolve
from actorlearner.tools import tuning
from actorlearner.tools.tuning import Sizing, climb, neighbours
from tests.commands import summary

START = Sizing(actors=1, envs_per_actor=64, batch_rollouts=2, threads=1, precision="fp32")
OPTIONS = partial(neighbours, cpus=8, lag="free", precisions=["fp32", "bf16"])


@pytest.mark.parametrize("lag", ["free", 0, 1])
def test_every_layout_in_reach_has_the_same_batch(lag):
    found, fresh = {START}, [START]
    while fresh:
        new = set(OPTIONS(fresh.pop(), lag=lag)) - found
        found, fresh = found | new, fresh + list(new)
    assert {each.envs_per_actor * each.batch_rollouts for each in found} == {128}
    varied = {name for name in Sizing._fields if len({getattr(each, name) for each in found}) > 1}
    assert varied == set(Sizing._fields) - (set() if lag == "free" else {"inference"})


def test_it_climbs_to_the_best_layout():
    def speed(layout):
        return min(layout.actors, 4) * (1 + (layout.precision == "bf16")) / layout.threads

    assert list(climb(START, OPTIONS, speed).items())[-1] == (START._replace(actors=4, precision="bf16"), 8)


def test_it_moves_to_central_inference_and_then_to_more_actors_than_it_would_give_a_policy():
    def speed(layout):
        return 1.5 * layout.actors if layout.inference == "central" else layout.actors

    best = list(climb(START, partial(OPTIONS, cpus=2), speed))[-1]
    assert (best.inference, best.actors) == ("central", 32)


@pytest.mark.parametrize("measured", [[90, 100, 110, 100], [100, 200]])
def test_one_measurement_decides_nothing(measured):
    speeds = iter(measured)
    assert climb(START, OPTIONS, lambda layout: next(speeds, None)) == {START: 100}


@pytest.mark.slow
def test_tune_gives_a_slow_env_more_actors_and_writes_a_file_that_trains(commands, tmp_path):
    (tmp_path / "tuned.toml").write_text("# mine")
    (tmp_path / "slow.toml").write_text(
        'env = "tests.toys:Slow"\nenv_kwargs = {seconds = 0.01}\nactors = 1\nrollout_length = 4\nsteps = 64'
    )
    pinned = "--envs-per-actor 2 --threads 1 --precision fp32 --inference actor"
    tune = commands.start(
        f"tune slow.toml {pinned} --seconds 200", prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    )
    assert "x the first. Train with: actorlearner train tuned-2.toml" in tune.ends()
    tuned = tomllib.loads((tmp_path / "tuned-2.toml").read_text())
    assert tuned["actors"] > 1
    assert (tuned["envs_per_actor"], tuned["batch_rollouts"], tuned["steps"]) == (2, 1, 64)
    assert (tmp_path / "tuned.toml").read_text() == "# mine"
    assert not (tmp_path / "runs").exists()
    commands.run("train tuned-2.toml --run-dir run")
    assert summary(tmp_path / "run")["env_steps"] == 64


@pytest.mark.slow
def test_tune_ends_on_time_or_on_a_signal_and_overwrites_nothing(commands, tmp_path):
    slow = "tune --env tests.toys:Slow --actors 1"
    assert "Raise --seconds" in commands.run(f"{slow} --seconds 1", status=1)
    tune = commands.start(slow)
    tune.says("steps/s")
    tune.send_signal(signal.SIGINT)
    tune.ends(130)
    assert not list(tmp_path.glob("*.toml"))
    assert "exists" in commands.run(f"{slow} --out .", status=2)


class Keyed(A2C):
    class Options(A2C.Options):
        key_size: int = 8


def first_trial(monkeypatch, **given):
    """Returns the config that the tuner's first trial would run with."""
    requests = []
    monkeypatch.setattr(tuning, "launch", lambda request, signals: requests.append(request))
    tuner = tuning.Tuner(complete(gather(None, {"env": "tests.toys:Toy"} | given)), (), math.inf, Signals())
    tuner.speed(tuner.start)
    return resolve(requests[0].options, "train")[0]


def test_a_trial_has_the_algorithm_and_settings_of_the_run_that_is_tuned_for(monkeypatch):
    real = resolve(gather(None, {"env": "tests.toys:Toy", "steps": 50_000}), "train")[0].options()
    trial = first_trial(monkeypatch, steps=50_000).options()
    assert trial["algo"] == "ppo"
    changed = {name for name in real if real[name] != trial[name]}
    assert changed == {"steps", "report_seconds", "quiet", "test_episodes", "run_dir"}


def test_a_trial_has_an_algorithms_own_options_whatever_their_names_start_with(monkeypatch):
    config = first_trial(monkeypatch, algo=Keyed, key_size=64, eval_every=100)
    assert (config.options()["key_size"], config.evaluation.eval_every) == (64, None)
