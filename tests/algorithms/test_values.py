"""Every algorithm tells a time limit from a true end, and learns on its defaults."""

from functools import partial

import pytest
import torch

from actorlearner import load_policy
from actorlearner.algorithms.registry import BUILT_IN
from tests import toys
from tests.commands import metrics

DISCRETE = [algo for algo in BUILT_IN if algo != "sac"]


@pytest.mark.parametrize("truncates", [True, False])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_a_time_limit_is_bootstrapped_and_a_true_end_is_not(train, algo, truncates):
    options = {"envs_per_actor": 4, "rollout_length": 10, "hidden": [16], "lr": 0.02, "normalise_rewards": False}
    options |= {"normalise_observations": False, "gamma": 0.9, "steps": 8000}
    if algo == "dqn":
        options |= {"replay_start": 100, "target_period": 10}
    if algo == "sac":
        options |= {"replay_start": 100, "tau": 0.1, "updates_per_step": 0.25, "minibatch_size": 64}
    result = train(env=partial(toys.Steered if algo == "sac" else toys.Toy, truncates=truncates), algo=algo, **options)
    value = load_policy(result)({"observation": torch.ones(1, 1)}, torch.zeros(1, 0)).values.item()
    assert value == pytest.approx(10, abs=0.4) if truncates else 2 < value < 4.1


@pytest.mark.parametrize("algo", DISCRETE)
def test_defaults_learn_cartpole(train, algo):
    assert train(env="CartPole-v1", algo=algo, stop_at_return=150).stop_reason == "return"


class Spot(toys.Toy):
    """Say on which side the bright square is."""

    observation_space = toys.image(36, 36, 1)

    def observe(self):
        self.side, frame = int(self.np_random.integers(2)), torch.zeros(36, 36, 1, dtype=torch.uint8)
        frame[14:22, 4 + 20 * self.side : 12 + 20 * self.side] = 255
        return frame.numpy()

    def reward(self, action):
        return float(action == self.side)


@pytest.mark.parametrize("algo", DISCRETE)
def test_defaults_learn_from_images(train, algo):
    options = {"replay_start": 500, "replay_size": 10_000, "epsilon_fraction": 0.02} if algo == "dqn" else {}
    result = train(env=partial(Spot, 1), algo=algo, steps=40_000, stop_at_return=0.9, threads=1, **options)
    assert result.stop_reason == "return"
    assert metrics(result.run_dir)[-1]["learner/skipped_updates"] == 0
