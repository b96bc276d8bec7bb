"""Runs a test on each build of the kernels that this CPU can run."""

import os
from pathlib import Path

import pytest

from actorlearner.fast.native import binding, build

# test_builds.py sets this, to run the same tests on a library of its own.
SPECIAL = os.environ.get("KERNELS_UNDER_TEST")


@pytest.fixture(params=["special"] if SPECIAL else binding.instruction_sets())
def kernels(request, monkeypatch):
    """The kernels that `fast` then uses. `calls` lists the kinds of struct that they have been given."""
    loaded = binding.Kernels(Path(SPECIAL or build.build(request.param)), request.param)
    run, loaded.calls = loaded.run, []
    loaded.run = lambda call: loaded.calls.append(type(call).__name__) or run(call)
    monkeypatch.setattr(binding, "load", lambda: loaded)
    return loaded
