"""A reward for the step after an episode's end is ignored only if the env says that this step is no real one."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from actorlearner.config.schema import EnvConfig
from actorlearner.envs.backends import open_batch
from actorlearner.errors import EnvFault


class AlwaysPays(gym.vector.VectorEnv):
    single_observation_space, single_action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, num_envs, mode=None):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode} if mode else {}

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(1, int), {}

    def step(self, actions):
        self.t += 1
        return np.zeros(1, int), np.ones(1), np.array([self.t % 3 == 2]), np.zeros(1, bool), {}


def second_return(**kwargs):
    with closing(open_batch(EnvConfig(AlwaysPays, env_kwargs=kwargs), 1, 0)) as batch:
        batch.reset(0)
        for _ in range(5):
            batch.send(np.zeros(1, int))
            batch.recv()
        return batch.episodes["return"].item()


def test_a_declared_filler_step_pays_nothing(messages):
    assert second_return(mode="NextStep") == 2
    assert not messages


def test_an_env_that_pays_there_must_say_when_it_resets():
    with pytest.raises(EnvFault, match=r"does not say when it resets.*SAME_STEP.*NEXT_STEP"):
        second_return()
