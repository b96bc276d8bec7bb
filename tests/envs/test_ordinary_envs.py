"""Rows of tables, stacked masks, boolean words and attributes that are set in a run work on every back end."""

from contextlib import closing
from decimal import Decimal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from actorlearner.config.schema import EnvConfig
from actorlearner.envs import calls
from actorlearner.envs.backends import maker_for, open_batch
from actorlearner.errors import EnvFault
from actorlearner.launch.policies import first_policy
from tests.parts import plan_for


class Row(gym.Env):
    observation_space, action_space = spaces.Box(-9, 9, (3,)), spaces.Discrete(2)

    def __init__(self, last=True, windy=True, label=""):
        self.last, self.windy, self.label = last, windy, label

    def reset(self, *, seed=None, options=None):
        return np.array([1.5, 2, self.last], object), {}


class Turns(gym.Env):
    """Only the action that is the step's number, modulo 3, is legal."""

    observation_space = spaces.Dict(step=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def _observe(self):
        return {"step": np.float32([self.t]), "action_mask": np.eye(3, dtype=np.int8)[self.t % 3]}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert action == self.t % 3
        self.t += 1
        return self._observe(), 1.0, False, self.t == 5, {}


def stacked(frames=3):
    return gym.wrappers.FrameStackObservation(Turns(), frames)


def stacked_together(num_envs):
    return gym.vector.SyncVectorEnv([stacked] * num_envs)


def opened(env, size=2, **settings):
    return closing(open_batch(EnvConfig(env, **settings), size, 0, workers=1))


@pytest.mark.parametrize("last", [True, np.True_, Decimal(1)])
def test_a_row_of_objects_is_read_as_numbers(last):
    with opened(partial(Row, last)) as batch:
        assert batch.reset(0)["observation"].tolist() == [[1.5, 2, 1]] * 2


@pytest.mark.parametrize("last", [None, "1"])
def test_an_entry_that_is_no_number_is_named(last):
    with opened(partial(Row, last)) as batch, pytest.raises(EnvFault, match=f"holds {last!r} at entry 2"):
        batch.reset(0)


@pytest.mark.parametrize("env", [stacked, partial(stacked, 2), partial(stacked, 1), stacked_together])
def test_the_newest_of_stacked_masks_applies(env):
    with opened(env) as batch:
        masks = [batch.reset(0)["action_mask"][0].tolist()]
        for t in range(5):
            batch.send(np.full(2, t % 3))
            step = batch.recv()
            masks.append((step.final_obs or step.obs)["action_mask"][0].tolist())
    assert masks == np.eye(3, dtype=bool).tolist() * 2


def test_predict_takes_the_newest_of_stacked_masks():
    policy, env = first_policy(plan_for(env=stacked)), stacked()
    obs = env.reset()[0]
    for t in range(5):
        assert policy.predict(obs)[0] == t % 3
        obs = env.step(t % 3)[0]


def test_the_first_lines_name_the_mask(train, messages):
    train(
        env="Taxi-v3" if "Taxi-v3" in gym.registry else "Taxi-v4",
        algo="a2c",
        steps=32,
        envs_per_actor=2,
        test_episodes=0,
    )
    assert 'action mask: from info["action_mask"]' in messages


def test_no_and_off_are_false_where_the_parameter_is_a_boolean():
    env = maker_for(EnvConfig(Row, env_kwargs={"last": "no", "windy": "Off", "label": "no"})).one()
    assert (env.last, env.windy, env.label) == (False, False, "no")
    lake = maker_for(EnvConfig("FrozenLake-v1", env_kwargs={"is_slippery": "no"})).one()
    assert len(lake.unwrapped.P[0][0]) == 1


@pytest.mark.parametrize("backend", ["native", "sync", "process"])
def test_set_wrapper_attr_reaches_either_form_of_an_env(backend):
    with opened("CartPole-v1", env_backend=backend) as batch:
        speeds = batch.reset(0)["observation"][:, 1].copy()
        for name, value in [("level", 2), ("tau", 0.0)]:
            calls.apply(calls.encode("set_wrapper_attr", [name, value], {}), batch.adapter)
        batch.send(np.zeros(2, int))
        assert batch.recv().obs["observation"][:, 1].tolist() == speeds.tolist()
        assert batch.adapter.ask("get_attr", None, "level") == [2, 2]
