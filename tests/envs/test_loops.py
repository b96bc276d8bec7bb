"""A simulator that owns its loop is an ordinary env, whose steps take unequal time."""

import traceback

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from actorlearner import load_policy
from actorlearner.envs import from_loop
from actorlearner.errors import EnvFault

SPACES = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
SEEN = np.float32([0.5])


def jobs(decide, seed):
    """The long job pays more for a decision, and the quick one for a minute."""
    rng, pay, minutes = np.random.default_rng(seed), 0.0, 0.0
    for _ in range(40):
        pay, minutes = ((1.0, 1.0), (3.0, 9.0))[decide(rng.random(1, np.float32), pay, duration=minutes)]
    decide(rng.random(1, np.float32), pay, duration=minutes, truncated=True, info={"over": 1})


def test_it_keeps_to_gymnasiums_rules():
    env = from_loop(jobs, *SPACES)
    check_env(env, skip_render_check=True)
    env.reset(seed=1)
    steps = [env.step(1) for _ in range(40)]
    assert steps[0][1:] == (3.0, False, False, {"duration": 9.0})
    assert steps[-1][1:] == (3.0, False, True, {"duration": 9.0, "over": 1})


def test_a_reset_or_a_close_unwinds_the_episode():
    ended = []

    def simulate(decide, seed):
        try:
            while True:
                try:
                    decide(SEEN, 0.0)
                except Exception:
                    ended.append("swallowed")
        finally:
            ended.append(seed)

    env = from_loop(simulate, *SPACES)
    env.reset(seed=1)
    env.step(0)
    env.reset(seed=2)
    assert ended == [1]
    env.close()
    assert ended == [1, 2]


def test_the_simulators_exception_has_its_traceback():
    def simulate(decide, seed):
        decide(SEEN, 0.0)
        raise KeyError("crane")

    env = from_loop(simulate, *SPACES)
    env.reset()
    with pytest.raises(KeyError, match="crane") as caught:
        env.step(0)
    assert traceback.extract_tb(caught.tb)[-1].name == "simulate"
    env.reset()


def test_a_simulator_that_just_returns_is_told_what_to_call():
    env = from_loop(lambda decide, seed: decide(SEEN), *SPACES)
    env.reset()
    with pytest.raises(EnvFault, match="terminated=True"):
        env.step(0)


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "ppo", "double_buffer": True},
        {"algo": "ppo", "fast": False, "env_backend": "process", "env_workers": 2},
        {"algo": "impala", "actors": 1},
        {"algo": "dqn", "steps": 6000, "gamma": 0.7},
    ],
    ids=str,
)
def test_the_discount_follows_the_time(train, options):
    run = train(**{"env": from_loop(jobs, *SPACES), "steps": 15_000, "test_episodes": 0} | options)
    assert load_policy(run).predict(SEEN)[0] == 0
