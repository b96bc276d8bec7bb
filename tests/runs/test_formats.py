"""Run folders of every format open, whole. The fixtures are never written again: a new format adds its own."""

import shutil

import pytest
import torch

from actorlearner import UsageError, load_policy
from actorlearner.cli import main
from actorlearner.runs import checkpoints
from tests.commands import ROOT, checkpoint, metrics, summary

FIXTURES = ROOT / "tests" / "fixtures"
# The outputs and the value for one observation, when the run was saved.
SAVED = {"format-1/ppo": [-0.01272802, 0.00974035, 0.14692067], "format-1/dqn": [-0.00591117, 0.01852, 0.64012617]}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_run_loads_and_resumes(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    policy, before = load_policy(run), summary(run)
    found = policy({"observation": torch.tensor([[0.1, -0.2, 0.03, 0.4]])}, torch.zeros(1, policy.state_size))
    assert [*found.outputs.flatten().tolist(), found.values.item()] == pytest.approx(SAVED[name], abs=1e-6)
    assert main(["resume", str(run), "--steps", "128"]) == 0
    assert metrics(run)[0] == metrics(FIXTURES / name)[0]
    assert summary(run)["gradient_steps"] > before["gradient_steps"]
    assert main(["train", str(run / "config.toml"), "--run-dir", str(tmp_path / "again")]) == 0


@pytest.mark.parametrize(("name", "kept"), [("ppo", {"advantage_memory": 0}), ("dqn", {"huber_delta": 1.0})])
def test_a_run_of_format_1_goes_on_with_the_loss_that_it_had(tmp_path, capsys, name, kept):
    run = shutil.copytree(FIXTURES / "format-1" / name, tmp_path / "run")
    assert main(["resume", str(run), "--steps", "128"]) == 0
    assert kept.items() <= checkpoint(run)["options"].items()
    assert "no effect" not in "".join(capsys.readouterr())


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    checkpoints.write(tmp_path / "later.pt", checkpoint(FIXTURES / "format-1/ppo") | {"format": 99})
    with pytest.raises(UsageError, match="Upgrade actorlearner"):
        load_policy(tmp_path / "later.pt")
