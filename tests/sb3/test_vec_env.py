import importlib
import sys
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from actorlearner.errors import UsageError
from tests.envs.pool_envs import Clock, Clocks, Nested

sb3 = pytest.importorskip("stable_baselines3")
DummyVecEnv = sb3.common.vec_env.DummyVecEnv


@pytest.fixture
def pool():
    from actorlearner.sb3 import DistributedVecEnv

    with ExitStack() as stack:
        yield lambda env, *shape: stack.enter_context(closing(DistributedVecEnv(env, *(shape or (2, 2)))))


def test_cartpole_by_id_agrees_with_dummy_vec_env(pool):
    """Its vector form is NEXT_STEP and ignores `reset_mask`, so plain envs must take its place."""
    ours, theirs = pool("CartPole-v1"), DummyVecEnv([partial(gym.make, "CartPole-v1")] * 4)
    assert ours.seed(5) == theirs.seed(5)
    assert np.array_equal(ours.reset(), theirs.reset())
    episodes = 0
    for actions in np.random.default_rng(0).integers(2, size=(80, 4)):
        step = ours.step(actions)
        assert data_equivalence(step, theirs.step(actions), exact=True)
        episodes += step[2].sum()
    assert episodes > 4


@pytest.mark.parametrize(
    "source",
    [
        Clock,
        Clocks,
        lambda num_envs: Clocks(num_envs, AutoresetMode.NEXT_STEP, honours_mask=True),
        lambda num_envs: gym.vector.SyncVectorEnv([Clock] * num_envs),
        lambda num_envs: gym.vector.SyncVectorEnv([Clock] * num_envs, autoreset_mode=AutoresetMode.DISABLED),
    ],
    ids=["plain", "dense-final-obs", "partial-reset", "sync-next-step", "sync-disabled"],
)
def test_every_kind_of_env_gives_the_same_real_transitions(pool, source):
    env = pool(source)
    env.reset()
    steps = [env.step(np.array(actions)) for actions in ([0, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0])]
    assert all(rewards.tolist() == [1] * 4 for _, rewards, _, _ in steps)
    assert [observations[3].tolist() for observations, *_ in steps] == [[1, 0], [1, 1], [1, 2]]
    assert steps[0][3][3]["terminal_observation"].tolist() == [0, 1]
    _, _, dones, infos = steps[-1]
    assert dones.tolist() == [True, True, True, False]
    assert [info["TimeLimit.truncated"] for info in infos] == [True, False, True, False]
    assert [info["terminal_observation"].tolist() for info in infos[:3]] == [[0, 3]] * 3
    assert [info["step"] for info in infos] == [3, 3, 3, 2]
    assert "terminal_observation" not in infos[3]


def test_a_batch_that_would_give_filler_steps_is_refused(pool):
    with pytest.raises(UsageError, match=r"Clocks.*NEXT_STEP.*SAME_STEP"):
        pool(lambda num_envs: Clocks(num_envs, AutoresetMode.NEXT_STEP))


def test_seeds_and_options_are_used_once_and_reset_infos_follow(pool):
    env = pool(Clock)
    env.seed(7)
    env.set_options([{"map": "moon"}, {}, {}, {"map": "mars"}])
    env.reset()
    assert [info["seed"] for info in env.reset_infos] == [7, 8, 9, 10]
    assert [info.get("map") for info in env.reset_infos] == ["moon", None, None, "mars"]
    env.step(np.array([0, 0, 0, 1]))
    assert env.reset_infos[3] == {"step": 0} and env.reset_infos[0]["seed"] == 7
    env.reset()
    assert env.reset_infos == [{"step": 0}] * 4


def test_attributes_methods_and_wrappers_by_index(pool):
    env = pool(lambda: gym.wrappers.TimeLimit(Clock(), 9))
    env.set_attr("level", 5, indices=[3, 0])
    assert env.get_attr("level") == [5, 0, 0, 5]
    assert env.get_attr("level", -1) == [5]
    assert env.env_method("level_plus", 1, times=2, indices=[3, 1, 0]) == [7, 2, 7]
    assert env.env_is_wrapped(gym.wrappers.TimeLimit, [1, 2]) == [True, True]
    assert env.env_is_wrapped(gym.wrappers.ClipAction) == [False] * 4
    with pytest.raises(AttributeError):
        env.get_attr("nothing")
    assert env.has_attr("level") and not env.has_attr("nothing")
    assert env.render().shape == (4, 4, 3)


def test_nested_terminal_observations(pool):
    env = pool(Nested, 1, 2)
    env.reset()
    actions = {"word": ("a", "b"), "pair": ([0, 1], [[0.5], [0.5]])}
    env.step(actions)
    assert [info["terminal_observation"]["echo"]["word"] for info in env.step(actions)[3]] == ["a", "b"]


def test_workers_host_a_users_own_vec_env(pool):
    def make(num_envs):
        return sb3.common.vec_env.VecMonitor(DummyVecEnv([partial(gym.make, "CartPole-v1", 12)] * num_envs))

    ours, theirs = pool(make, 1, 4), make(4)
    assert ours.seed(5) == theirs.seed(5)
    assert np.array_equal(ours.reset(), theirs.reset())
    cut_short = set()
    for _ in range(30):
        actions = np.array([0, 1, _ % 2, 1])
        got, wanted = ours.step(actions), theirs.step(actions)
        for info in got[3] + wanted[3]:
            if "episode" in info:
                del info["episode"]["t"]
                cut_short.add(info["TimeLimit.truncated"])
        assert data_equivalence(got, wanted, exact=True)
    assert cut_short == {True, False}
    ours.set_attr("level", 3, indices=[2])
    assert ours.get_attr("level", 2) == ours.env_method("get_wrapper_attr", "level", indices=[2]) == [3]
    assert ours.env_is_wrapped(gym.wrappers.TimeLimit) == [True] * 4


def test_a_missing_sb3_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "actorlearner.sb3", raising=False)
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(ImportError, match="`sb3` extra"):
        importlib.import_module("actorlearner.sb3")
