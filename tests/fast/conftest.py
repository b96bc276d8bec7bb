"""Runs a test on each build of the kernels that this CPU can run."""

import os
from pathlib import Path

import pytest

from actorlearner.fast import autograd, network_trial
from actorlearner.fast.native import binding, build

# test_builds.py sets this, to run the same tests on a library of its own.
SPECIAL = os.environ.get("KERNELS_UNDER_TEST")


@pytest.fixture(params=["special"] if SPECIAL else binding.instruction_sets())
def kernels(request, monkeypatch):
    """The kernels that `fast` then uses. `calls` lists the kinds of struct that they have been given.

    It leaves out those of a network's trial, and the one that only measures a tape.
    """
    loaded = binding.Kernels(Path(SPECIAL or build.build(request.param)), request.param)
    run, loaded.calls = loaded.run, []

    def run_listed(call):
        loaded.calls += {type(call).__name__} - {"MeasureTape"}
        run(call)

    loaded.run = run_listed
    monkeypatch.setattr(binding, "load", lambda: loaded)
    monkeypatch.setattr(autograd, "_LEAST_MLP_WORK", 0)  # so that tiny networks take every path
    agree = network_trial._agree

    def agree_unlisted(*arguments):
        count = len(loaded.calls)
        result = agree(*arguments)
        del loaded.calls[count:]
        return result

    monkeypatch.setattr(network_trial, "_agree", agree_unlisted)
    return loaded
