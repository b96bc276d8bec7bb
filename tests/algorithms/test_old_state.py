"""What an older checkpoint holds of an algorithm reaches the algorithm of today."""

import torch

from actorlearner.runs import checkpoints
from actorlearner.runs.migrations.format_2 import complete_algorithms
from tests.commands import ROOT


def test_the_target_network_of_format_1_is_among_the_modules():
    path, state = checkpoints.newest(ROOT / "tests" / "fixtures" / "format-1" / "dqn")
    torch.testing.assert_close(state["policies"]["main"]["parts"]["target"], torch.load(path)["algorithm"]["target"])


def migrated(algorithm):
    policy = {"algorithm": algorithm, "parts": {}}
    complete_algorithms({"options": {"advantage_memory": 100}, "policies": {"main": policy}})
    return policy


def test_the_steering_of_the_entropy_is_kept():
    steering = {"log_entropy_factor": 0.5, "entropy_progress": 0.25}
    found = migrated({"advantage_variance": [3.0, 2.0], **steering})["algorithm"]
    assert found == {"advantage_variance": [3.0, 2.0], "entropy_steering": steering}


def test_a_users_own_state_is_left_as_it_is():
    policy = migrated({"target": 0.5})
    assert (policy["algorithm"], policy["parts"]) == ({"target": 0.5}, {})
