"""Wrappers with running statistics spoil neither the reported returns nor the saved policy."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

from actorlearner import UsageError, evaluate
from actorlearner.config.schema import EnvConfig, PolicyConfig
from actorlearner.envs.adapters.factory import open_envs
from actorlearner.envs.backends import maker_for, open_batch, probe
from actorlearner.tools import check
from tests.commands import metrics


class Wage(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 50.0, self.t == 3, False, {}


def scaled():
    return wrappers.NormalizeReward(Wage())


def clipped():
    env = wrappers.RecordEpisodeStatistics(scaled())
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def scaled_together(num_envs):
    return vector.ClipReward(vector.NormalizeReward(SyncVectorEnv([Wage] * num_envs)), -5, 5)


def each_scaled(num_envs):
    return vector.ClipReward(SyncVectorEnv([scaled] * num_envs), -5, 5)


def under_vec_normalize(num_envs, env=Wage, **settings):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    return vec_env.VecNormalize(vec_env.DummyVecEnv([env] * num_envs), **settings)


@pytest.mark.parametrize(
    ("env", "backend", "reward"),
    [
        (scaled, "auto", 50),
        (clipped, "auto", 50),
        (scaled_together, "auto", 50),
        (each_scaled, "auto", 50),
        (partial(under_vec_normalize, env=scaled, norm_obs=False), "auto", 50),
        (lambda: wrappers.NormalizeReward(wrappers.ClipReward(Wage(), -7, 7)), "process", 7),
        (lambda: wrappers.ClipReward(Wage(), -7, 7), "auto", 7),
    ],
)
def test_rewards_are_those_under_the_normaliser(env, backend, reward):
    with closing(open_batch(EnvConfig(env, env_backend=backend), 2, 0, workers=1)) as batch:
        batch.reset(0)
        for _ in range(3):
            batch.send(np.zeros(2, int))
            assert batch.recv().reward.tolist() == [reward] * 2
        assert batch.episodes["return"].tolist() == [3 * reward] * 2


def test_training_and_evaluation_report_the_envs_own_returns(train, messages):
    result = train(env=clipped, algo="a2c", envs_per_actor=2, rollout_length=8, steps=48, test_episodes=0)
    assert metrics(result.run_dir)[-1]["episode/return"] == 150
    assert evaluate(result, env=clipped, episodes=2).mean_return == 150
    assert any("own units: NormalizeReward, TransformReward" in line for line in messages)


def test_other_trainers_get_their_wrappers():
    adapter = open_envs(maker_for(EnvConfig(scaled)), 1, [], gym.vector.AutoresetMode.SAME_STEP, for_training=False)
    assert type(adapter.envs[0]) is wrappers.NormalizeReward


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(scaled()), 9), "NormalizeObservation"),
        (lambda num_envs: vector.NormalizeObservation(SyncVectorEnv([Wage] * num_envs)), "NormalizeObservation"),
        (lambda num_envs: SyncVectorEnv([lambda: wrappers.NormalizeObservation(Wage())]), "NormalizeObservation"),
        (under_vec_normalize, "VecNormalize"),
        (lambda: wrappers.TransformReward(scaled(), lambda reward: reward - 0.1), "NormalizeReward"),
        (lambda: wrappers.ClipReward(scaled(), 0, 1), "NormalizeReward"),
        pytest.param(lambda num_envs: AsyncVectorEnv([scaled] * num_envs), "NormalizeReward", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_left_out_is_refused_by_name(env, name):
    with pytest.raises(UsageError, match=f"is under {name},.* Remove that wrapper"):
        probe(EnvConfig(env), 0)


def test_check_names_the_wrappers(monkeypatch):
    monkeypatch.setattr(check, "_SECONDS", 0.01)
    lines = []
    assert check.check(EnvConfig(lambda: wrappers.NormalizeObservation(scaled())), 1, lines.append, PolicyConfig()) == 1
    assert "under NormalizeObservation" in lines[-1]
    assert any(line.startswith("note: left out") and "NormalizeReward" in line for line in lines)


def test_frozen_statistics_are_used():
    def frozen():
        env = wrappers.NormalizeObservation(Wage())
        env.obs_rms.mean[:], env.update_running_mean = 4, False
        return wrappers.NormalizeReward(env)

    probe(EnvConfig(frozen), 0)
    with closing(open_batch(EnvConfig(frozen), 1, 0)) as batch:
        assert batch.reset(0)["observation"].item() == pytest.approx(-4)
