import itertools
import logging
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

import actorlearner
from tests.commands import Commands

settings.register_profile("quick", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in jobs that it starts in the background
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests share cores, where spinning threads starve each other


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_options_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ACTORLEARNER_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def train(tmp_path):
    """`actorlearner.train` in a new folder; inline and on the CPU unless told otherwise."""
    numbers = itertools.count()

    def run(source=None, **options):
        defaults = {"run_dir": tmp_path / f"run-{next(numbers)}", "actors": 0, "device": "cpu"}
        return actorlearner.train(source, **(defaults | options))

    return run


@pytest.fixture
def commands(tmp_path):
    started = Commands(tmp_path)
    yield started
    started.end()


@pytest.fixture
def messages():
    """What this process tells the user."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("actorlearner")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
