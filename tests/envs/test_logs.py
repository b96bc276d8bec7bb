"""What an env logs, to a file or in its info, is not lost."""

import csv
import logging
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from actorlearner import UsageError
from actorlearner.config.schema import EnvConfig
from actorlearner.envs.backends import open_batch, probe
from tests.commands import metrics


class Toll(gym.Env):
    """Costs 1 on all of its `length` steps but the last, and fines 2 on the second. A reset's info is no step's."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, opener=None, env_index=0):
        self.log, self.length = opener and opener(env_index), 3 + env_index % 2

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {"cost": 100}

    def step(self, action):
        self.t += 1
        info = {"cost": int(self.t < self.length), "name": "toll", "row": np.ones(2)}
        info |= {"fines": {"speed": np.float32(2)}} if self.t == 2 else {}
        return np.zeros(1, np.float32), 0.0, self.t == self.length, False, info


def tolls(num_envs, mode):
    return SyncVectorEnv([partial(Toll, env_index=row) for row in range(num_envs)], autoreset_mode=mode)


def logger_of(path):
    logger = logging.Logger("toll")
    logger.addHandler(logging.FileHandler(path, "w"))
    return logger


@pytest.mark.parametrize(
    ("env", "backend"),
    [(Toll, "sync"), (Toll, "process"), *((partial(tolls, mode=mode), "auto") for mode in AutoresetMode)],
)
def test_the_numbers_in_info_are_summed_over_each_episode(env, backend):
    ends = []
    with closing(open_batch(EnvConfig(env, env_backend=backend), 2, 0, workers=1)) as batch:
        batch.reset(0)
        for _ in range(12):
            batch.send(np.zeros(2, int))
            batch.recv()
            names = ("length", "info/cost", "info/cost/sum", "info/fines/speed/sum")
            ends += zip(*(batch.episodes.get(name, ()) for name in names), strict=True)
    assert len(ends) >= 5
    assert set(ends) == {(3, 0, 2, 2), (4, 0, 3, 2)}


def test_a_run_reports_the_sum_and_each_copy_keeps_its_own_log(train, tmp_path):
    env = partial(Toll, lambda index: (tmp_path / f"{index}.csv").open("w"))
    result = train(env=env, algo="a2c", envs_per_actor=1, rollout_length=8, steps=32, test_episodes=0)
    last = metrics(result.run_dir)[-1]
    assert (last["info/cost"], last["info/cost/sum"]) == (0, last["episode/length"] - 1)


@pytest.mark.parametrize(
    ("opener", "backend"),
    [
        (lambda path: path.open("w"), "auto"),
        (lambda path: path.open("wb"), "process"),
        (lambda path: csv.writer(path.open("w+")), "auto"),
        (logger_of, "auto"),
    ],
)
def test_copies_that_would_overwrite_one_log_are_refused(tmp_path, opener, backend):
    def make():
        return gym.wrappers.TimeLimit(Toll(lambda _: opener(tmp_path / "toll.csv")), 9)

    with pytest.raises(UsageError, match=r"opens \S*toll.csv for writing.*`env_index`"):
        probe(EnvConfig(make, env_backend=backend), 0)


def test_appending_and_one_open_file_for_all_are_fine(tmp_path, messages):
    with (tmp_path / "all.csv").open("w") as file:
        for opener in (lambda _: file, lambda _: (tmp_path / "toll.csv").open("a")):
            probe(EnvConfig(partial(Toll, opener)), 0)
    assert not messages
