"""Every back end describes an env alike, and answers the same questions about it."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from actorlearner import load_policy
from actorlearner.config.schema import EnvConfig
from actorlearner.data.spaces import Spaces
from actorlearner.envs import backends, calls
from tests import toys
from tests.envs.pool_envs import Clock


def stacked():
    return gym.wrappers.FrameStackObservation(toys.Sampled(toys.image(8, 8)), 3)


def gathered(env, mode=AutoresetMode.SAME_STEP):
    return lambda num_envs: gym.vector.SyncVectorEnv([env] * num_envs, autoreset_mode=mode)


def every_back_end(env):
    return [EnvConfig(env, name) for name in ("sync", "process")] + [
        EnvConfig(gathered(env), name) for name in ("native", "process")
    ]


@pytest.mark.parametrize(
    ("env", "frames", "mask"),
    [(stacked, 3, None), *((partial(toys.Masked, (5,), at), 1, at) for at in ("observation", "info", "method"))],
)
def test_every_back_end_describes_an_env_alike(env, frames, mask):
    first, *others = (backends.probe(config, 0).describe() for config in every_back_end(env))
    assert (first["frames"], first["mask"]) == (frames, mask)
    assert others == [first] * 3


@pytest.mark.parametrize(("started", "frames", "resumed"), [("sync", 3, "process"), ("process", 1, "sync")])
def test_a_run_resumes_on_another_back_end_with_its_frames_as_saved(train, monkeypatch, started, frames, resumed):
    """Checkpoints of format 1 that were made on the process back end say that a stack of frames is one frame."""
    options = {"env": stacked, "algo": "dqn", "envs_per_actor": 2, "rollout_length": 8, "save_replay": True}
    options |= {"replay_start": 16, "replay_size": 500, "minibatch_size": 8}
    with monkeypatch.context() as patch:
        patch.setattr(backends, "Spaces", lambda *given, **room: Spaces(*given[:3], frames, **room))
        first = train(**options, env_backend=started, steps=48)
    second = train(**options, env_backend=resumed, steps=96, run_dir=first.run_dir, resume_if_exists=True, actors=1)
    assert second.env_steps >= 96
    assert load_policy(second).spaces.frames == frames


@pytest.mark.parametrize("config", every_back_end(lambda: gym.wrappers.TimeLimit(Clock(), 9)))
def test_a_method_is_called_through_wrappers_on_every_back_end(config):
    with closing(backends.open_batch(config, 4, 0, workers=2)) as batch:
        assert batch.adapter.ask("call", None, "level_plus", (2,), {"times": 3}) == [6] * 4


class NarrowingMask(toys.Toy):
    """Allows only action `t % 2`, and is cut off after three steps."""

    def __init__(self):
        super().__init__(length=3, truncates=True)

    def action_masks(self):
        return np.arange(2) == self.t % 2


@pytest.mark.parametrize(
    "config",
    [
        *every_back_end(NarrowingMask)[:2],
        *(EnvConfig(gathered(NarrowingMask, mode)) for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED)),
    ],
)
def test_a_truncated_episode_ends_with_its_own_mask(config):
    with closing(backends.open_batch(config, 2, 0, workers=1)) as batch:
        batch.reset(0)
        for action in (0, 1, 0):
            batch.send(np.full(2, action))
            step = batch.recv()
        assert step.final_obs["action_mask"].tolist() == [[False, True]] * 2


def test_a_vec_env_keeps_the_seed_of_each_env():
    """The adapter sets a private field of Stable-Baselines3's for this, which has no public way."""
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    batch = backends.open_batch(EnvConfig(lambda num_envs: vec_env.DummyVecEnv([Clock] * num_envs)), 3, 0)
    with closing(batch):
        assert [info["seed"] for info in batch.adapter.reset([9, 4, 7], [None] * 3)] == [9, 4, 7]


@pytest.mark.parametrize("base", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_subclass_of_a_vector_env_is_stepped_by_its_own_step(base):
    class Generous(base):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards * 100, *rest

    config = EnvConfig(lambda num_envs: Generous([partial(gym.make, "CartPole-v1")] * num_envs))
    with closing(backends.open_batch(config, 2, 0)) as batch:
        batch.reset(0)
        batch.send(np.zeros(2, int))
        assert batch.recv().reward.tolist() == [100, 100]


@pytest.mark.parametrize("honours", [True, False])
def test_a_vector_env_that_ignores_the_reset_mask_is_named(messages, honours):
    class Clocks(gym.vector.VectorEnv):
        metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        single_observation_space, single_action_space = toys.box(1), gym.spaces.Discrete(2)

        def __init__(self, num_envs):
            self.num_envs, self.time = num_envs, np.zeros((num_envs, 1), np.float32)

        def reset(self, seed=None, options=None):
            self.time[options["reset_mask"] if options and honours else ...] = 0
            return self.time.copy(), {}

        def step(self, actions):
            self.time += 1
            return self.time.copy(), np.ones(2), self.time[:, 0] >= [2, 5], np.zeros(2, bool), {}

    with closing(backends.open_batch(EnvConfig(Clocks), 2, 0)) as batch:
        batch.reset(0)
        for _ in range(2):
            batch.send(np.zeros(2, int))
            step = batch.recv()
    assert step.obs["observation"].tolist() == [[0], [2]]
    assert sum("outside the mask" in line for line in messages) == (not honours)


def test_each_env_gets_its_own_copy_of_a_calls_arguments():
    class Levels(toys.Counting):
        def set_levels(self, levels):
            self.level = levels.pop()

    with closing(backends.open_batch(EnvConfig(Levels, "sync"), 2, 0)) as batch:
        calls.apply(calls.encode("set_levels", [[7, 8]], {}), batch.adapter)
        assert batch.adapter.ask("get_attr", None, "level") == [8, 8]
