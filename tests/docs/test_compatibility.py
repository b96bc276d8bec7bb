"""The table of what works with what is current, and whatever it accepts does learn."""

import runpy

import pytest

from actorlearner.algorithms.registry import BUILT_IN
from tests.commands import ROOT, checkpoint, metrics

SCRIPT = runpy.run_path(ROOT / "docs" / "write_compatibility.py", run_name="__script__")
CASES = [pytest.param(case, id=f"{algo}: {row}") for algo in BUILT_IN for row, case in SCRIPT["cases"](algo).items()]
SHORT = {"rollout_length": 8, "steps": 128, "hidden": [16], "threads": 1, "test_episodes": 0, "quiet": True}


def test_the_table_is_current():
    written = SCRIPT["page"]()
    assert (ROOT / "docs" / "compatibility.md").read_text() == written, "run `python docs/write_compatibility.py`"


def assert_learns(train, options):
    """Asserts that every optimiser took steps, skipped none, and had a gradient for each of its parameters."""
    replay = {"replay_start": 16, "updates_per_step": 0.25} if options["algo"] in ("dqn", "sac") else {}
    result = train(**options, **replay, **SHORT)
    assert result.stop_reason == "steps"
    assert result.gradient_steps > 1
    assert metrics(result.run_dir)[-1]["learner/skipped_updates"] == 0
    for policy in checkpoint(result.run_dir)["policies"].values():
        for name in policy["parts"].keys() & {"optimiser", "critic_optimiser"}:
            idle = [index for index, state in policy["parts"][name]["rule"].items() if not state["exp_avg_sq"].any()]
            assert policy["parts"][name]["rule"] and not idle, f"no gradient reached the parameters {idle} of {name}"
        assert policy["weights"]["network.output.bias"].any(), "the weights have not changed"  # it starts at zero


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES)
def test_each_accepted_combination_learns(train, options):
    if not SCRIPT["is_accepted"](options):
        pytest.skip("the table says no")
    assert_learns(train, options)


def test_a_run_that_changes_no_weight_does_not_pass(train):
    options = SCRIPT["cases"]("ppo")["Discrete actions"]
    assert_learns(train, options)
    with pytest.raises(AssertionError, match="have not changed"):
        assert_learns(train, options | {"lr": 0})
