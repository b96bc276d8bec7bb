"""Children are started as they are on macOS and Windows."""

import sys

import pytest

from tests.commands import summary

SCRIPT = """
import gymnasium as gym
import psutil
import actorlearner
from actorlearner.processes import parent

parent.START_METHOD = "spawn"
print("the script runs")


def make():
    print("spawned" if "spawn_main" in " ".join(psutil.Process().cmdline()) else "not spawned", flush=True)
    return gym.make("CartPole-v1")


actorlearner.train(env=make, actors=1, envs_per_actor=2, steps=500, run_dir="run")
"""


@pytest.mark.slow
def test_a_script_with_no_guard_trains_an_env_of_its_own(commands, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    lines = commands.program(sys.executable, "script.py").ends().splitlines()
    assert lines.count("the script runs") == 1 and lines.count("spawned") == 2
    assert summary(tmp_path / "run")["env_steps"] >= 500


SWEEP = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import actorlearner
from tests.toys import Toy


class Mine(Toy):
    pass


def trial():
    actorlearner.train(env=Mine, actors=1, envs_per_actor=2, steps=100, run_dir="run")


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(trial).result()
"""


def test_a_spawned_worker_of_a_sweep_trains_an_env_from_its_script(commands, tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    commands.program(sys.executable, "sweep.py").ends()
    assert summary(tmp_path / "run")["env_steps"] >= 100
    assert "__mp_main__" not in (tmp_path / "run/config.toml").read_text()
