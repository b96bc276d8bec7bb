"""DQN values each combination of an action's parts."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from tests import toys
from tests.parts import plan_for

# The best pair is made of the two parts that are worst on average.
PAY = np.array([[0, 0, -2], [-2, -2, 1], [0, 0, -2]])


class Pairs(toys.Toy):
    action_space = spaces.MultiDiscrete([3, 3])

    def reward(self, action):
        return float(PAY[tuple(action)])


SHORT = {"algo": "dqn", "replay_start": 300, "n_step": 1, "hidden": [16], "threads": 1, "test_episodes": 0}


@pytest.mark.parametrize("fast", [True, False])
def test_the_best_pair_is_learned_exported_and_taken_over(train, tmp_path, fast):
    run = train(env=Pairs, env_kwargs={"length": 1}, steps=1200, lr=0.01, fast=fast, **SHORT).run_dir
    later = train(env=Pairs, warm_start=run, steps=32, threads=1, test_episodes=0).run_dir
    for each in (run, later):
        assert actorlearner.load_policy(each).predict(np.ones(1))[0].tolist() == [1, 2]
    if fast:
        actorlearner.export(run, tmp_path / "policy.pt2")
        assert torch.export.load(tmp_path / "policy.pt2").module()(torch.ones(2, 1)).tolist() == [[1, 2]] * 2


@pytest.mark.parametrize("fast", [True, False])
def test_a_combination_is_legal_only_if_each_part_is(train, fast):
    result = train(env=toys.Masked, env_kwargs={"sizes": (5, 4)}, steps=640, fast=fast, **SHORT)  # the env checks
    action, _ = actorlearner.load_policy(result.run_dir).predict(np.ones(1), action_masks=np.arange(9) % 4 == 3)
    assert action.tolist() == [3, 2]


@pytest.mark.parametrize(("switches", "head"), [(9, "joint_epsilon_greedy"), (10, "epsilon_greedy")])
def test_too_many_combinations_are_valued_part_by_part(switches, head):
    plan = plan_for(env=partial(toys.Sampled, None, spaces.MultiBinary(switches)), algo="dqn")
    assert plan.config.options()["distribution"] == head
