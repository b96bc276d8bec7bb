"""Runs whose streams, limits or simulators are not as they should be."""

import ctypes
import sys

import pytest

from tests import toys
from tests.commands import summary

TRAIN = "train --env tests.toys:Toy --actors 2 --envs-per-actor 2 --steps 200 --run-dir run"
OWN_PROCESS = """
import multiprocessing
from typing import TYPE_CHECKING
from tests.toys import Toy

if TYPE_CHECKING:
    from nowhere import Settings

def simulate(pipe):
    while True:
        pipe.send(pipe.recv())

class Simulated(Toy):
    def __init__(self, settings: SETTINGS = None):
        super().__init__()
        self.pipe, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=simulate, args=[theirs], daemon=True).start()
        self.reward(0)

    def reward(self, action):
        self.pipe.send(float(action))
        assert self.pipe.poll(30)
        return self.pipe.recv()
""".replace("SETTINGS", "Settings" if sys.version_info >= (3, 14) else "'Settings'")


class Segfaulting(toys.Toy):
    steps = 0

    def reward(self, action):
        self.steps += 1
        return ctypes.string_at(0) if self.steps == 50 else 1.0


def test_closed_streams_a_long_tmpdir_and_a_low_soft_limit_do_no_harm(commands, tmp_path):
    (long := tmp_path / ("x" * 150)).mkdir()
    shell = ["sh", "-c", 'ulimit -Sn 16; exec "$@" <&- >&- 2>&-', "sh"]
    commands.start(f"{TRAIN} --env-backend process --env-workers 1", prefix=shell, TMPDIR=str(long)).ends()
    assert (summary(tmp_path / "run")["stop_reason"], summary(tmp_path / "run")["actor_restarts"]) == ("steps", 0)


@pytest.mark.slow
def test_a_reader_that_leaves_does_not_change_the_exit_status(commands):
    commands.start(TRAIN, prefix=["bash", "-c", 'set -o pipefail; "$@" | head -1', "sh"]).ends()


def test_a_low_hard_limit_on_open_files_is_named(commands):
    assert "`ulimit -n` allows 20" in commands.start(TRAIN, prefix=["sh", "-c", 'ulimit -n 20; exec "$@"', "sh"]).ends(
        2
    )


def test_an_env_that_segfaults_is_blamed_with_its_line(train, messages):
    result = train(env=Segfaulting, actors=1, envs_per_actor=1, rollout_length=16, steps=200)
    assert result.bottleneck == "restarts" and result.actor_restarts >= 3
    line = Segfaulting.reward.__code__.co_firstlineno + 2
    assert any("SIGSEGV" in text and f"line {line} in reward" in text for text in messages)


@pytest.mark.parametrize("backend", ["sync", "process"])
def test_an_env_may_start_a_process_whose_target_is_in_its_own_file(train, tmp_path, backend):
    (file := tmp_path / f"simulated_{backend}.py").write_text(OWN_PROCESS)
    result = train(env=f"{file}:Simulated", env_backend=backend, actors=1, envs_per_actor=1, steps=64)
    assert (result.stop_reason, result.actor_restarts) == ("steps", 0)
