"""Run folders of every format open, whole. The fixtures are never written again: a new format adds its own."""

import math
import shutil

import pytest
import torch

from actorlearner import UsageError, load_policy
from actorlearner.cli import main
from actorlearner.learner.episodes import EpisodesState
from actorlearner.learner.progress import ProgressState
from actorlearner.runs import checkpoints
from tests.commands import ROOT, checkpoint, metrics, summary

FIXTURES = ROOT / "tests" / "fixtures"
# The outputs and the value for one observation, when the run was saved.
SAVED = {"format-1/ppo": [-0.01272802, 0.00974035, 0.14692067], "format-1/dqn": [-0.00591117, 0.01852, 0.64012617]}
# By run and policy, the first two outputs and the value for an observation whose numbers rise from 0 to 1.
SAVED_FOR_A_RAMP = {
    ("format-2/ppo", None): [0.00034521, 0.00105363, -0.08671869],
    ("format-2/dqn", None): [-0.06444543, 0.02140222, -3.85190296],
    ("format-2/sac", None): [0.01581036, 0.00809449, 0.01517428],
    ("format-2/self-play", None): [0.0137491, -0.01153809, 0.94179755],
    ("format-2/policies", "speaker_0"): [0.00878579, -0.02132867, -0.34788263],
    ("format-2/policies", "listener_0"): [-0.01108076, -0.0039577, -1.09616959],
}
# An observation, the chance of the first action and the value.
SAVED_FOR_AN_OBSERVATION = {
    "picks": ({"jobs": [[1.0, 2.0], [1.5, 1.2]], "hour": [1.0]}, [0.4719131, 0.1755729]),
    "memory": ([0.1, -0.2, 0.03, 0.4], [0.01, 0.5250344]),
    "limit": ([0.5], [0.5164518, 0.0491073]),
}


@pytest.mark.parametrize("name", SAVED_FOR_AN_OBSERVATION)
def test_a_policy_of_format_3_acts_as_it_did(name):
    policy, (obs, expected) = load_policy(FIXTURES / "format-3" / name), SAVED_FOR_AN_OBSERVATION[name]
    assert [policy.action_probabilities(obs)[0], policy.value(obs)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", SAVED)
def test_a_policy_of_format_1_acts_as_it_did(name):
    policy = load_policy(FIXTURES / name)
    found = policy({"observation": torch.tensor([[0.1, -0.2, 0.03, 0.4]])}, torch.zeros(1, policy.state_size))
    assert [*found.outputs.flatten().tolist(), found.values.item()] == pytest.approx(SAVED[name], abs=1e-6)


@pytest.mark.parametrize(("run", "name"), SAVED_FOR_A_RAMP)
def test_a_policy_of_format_2_acts_as_it_did(run, name):
    policy = load_policy(FIXTURES / run, name)
    obs = {leaf.key: torch.linspace(0, 1, math.prod(leaf.shape)).view(1, *leaf.shape) for leaf in policy.spaces.leaves}
    found = policy(obs, torch.zeros(1, policy.state_size))
    expected = pytest.approx(SAVED_FOR_A_RAMP[run, name], abs=1e-5)
    assert [*found.outputs.flatten()[:2].tolist(), found.values.item()] == expected


@pytest.mark.parametrize("name", [str(path.relative_to(FIXTURES)) for path in sorted(FIXTURES.glob("format-*/*"))])
def test_a_saved_run_resumes_and_can_be_repeated(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    before = summary(run)
    assert main(["resume", str(run), "--steps", "128"]) == 0
    assert metrics(run)[0] == metrics(FIXTURES / name)[0]
    assert summary(run)["gradient_steps"] > before["gradient_steps"]
    assert main(["train", str(run / "config.toml"), "--run-dir", str(tmp_path / "again")]) == 0


@pytest.mark.parametrize(
    ("name", "kept"), [("ppo", {"advantage_memory": 0, "adam_beta2": 0.999}), ("dqn", {"huber_delta": 1.0})]
)
def test_a_run_of_format_1_goes_on_with_the_loss_that_it_had(tmp_path, capsys, name, kept):
    run = shutil.copytree(FIXTURES / "format-1" / name, tmp_path / "run")
    assert main(["resume", str(run), "--steps", "128"]) == 0
    assert kept.items() <= checkpoint(run)["options"].items()
    assert "no effect" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["format-1/ppo", "format-2/ppo", "format-2/self-play"])
def test_an_older_run_has_all_of_todays_progress_and_keeps_its_best(name):
    path, state = checkpoints.newest(FIXTURES / name)
    mean, step = torch.load(path)["kept"]["best"]
    assert state["run"].keys() == ProgressState.__required_keys__
    assert state["run"]["episodes"].keys() == EpisodesState.__required_keys__
    assert state["kept"].keys() == checkpoints.Kept.__required_keys__
    assert (state["kept"]["best"]["score"][0], state["kept"]["best"]["step"]) == (mean, step)
    assert not state["run"]["episodes"]["starts_afresh"]  # its first returns were not kept


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    checkpoints.write(tmp_path / "later.pt", checkpoint(FIXTURES / "format-1/ppo") | {"format": 99})
    with pytest.raises(UsageError, match="Upgrade actorlearner"):
        load_policy(tmp_path / "later.pt")
