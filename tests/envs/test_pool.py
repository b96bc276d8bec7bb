from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from actorlearner.envs import ProcessVectorEnv
from actorlearner.envs.adapters import infos
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.suites import maker_of
from actorlearner.errors import EnvFault, UsageError
from tests.envs.pool_envs import Clock, Clocks, Nested


@pytest.fixture
def pool():
    with ExitStack() as stack:
        yield lambda env, *shape, **kw: stack.enter_context(closing(ProcessVectorEnv(env, *(shape or (2, 2)), **kw)))


def no_space(*_):
    raise OSError(28, "No space left on device")


def recorded_cartpole():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=15))


def without_times(info):
    return {k: without_times(v) if isinstance(v, dict) else v for k, v in info.items() if k not in ("t", "_t")}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_plain_envs_agree_with_gymnasium(pool, mode):
    ours = pool(recorded_cartpole, 2, 3, autoreset_mode=mode)
    theirs = gym.vector.SyncVectorEnv([recorded_cartpole] * 6, autoreset_mode=mode)
    assert ours.metadata["autoreset_mode"] is mode
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert data_equivalence(ours.reset(seed=3), theirs.reset(seed=3), exact=True)
    for actions in np.random.default_rng(0).integers(2, size=(50, 6)):
        (*got, info), (*wanted, wanted_info) = ours.step(actions), theirs.step(actions)
        assert data_equivalence(got, wanted, exact=True)
        assert data_equivalence(without_times(info), without_times(wanted_info), exact=True)
        if mode is AutoresetMode.DISABLED and (ended := got[2] | got[3]).any():
            assert data_equivalence(*(env.reset(options={"reset_mask": ended}) for env in (ours, theirs)), exact=True)


def test_native_batches_keep_their_mode_and_get_their_own_seeds(pool):
    env = pool("CartPole-v1", autoreset_mode=AutoresetMode.SAME_STEP)
    assert env.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    for seed in (1, [9, 4, 7, 1]):
        first = env.reset(seed=seed)[0]
        assert len(np.unique(first, axis=0)) == 4
        assert np.array_equal(env.reset(seed=seed)[0], first)


def test_seeds_and_options_reach_each_env(pool):
    env = pool(EnvMaker(Clock))
    assert env.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    assert env.reset(seed=10)[1]["seed"].tolist() == [10, 11, 12, 13]
    info = env.reset(seed=[5, None, None, 2], options={"map": "moon"})[1]
    assert (info["seed"].tolist(), info["_seed"].tolist()) == ([5, 0, 0, 2], [True, False, False, True])
    assert info["map"].tolist() == ["moon"] * 4
    with pytest.raises(UsageError, match="3 seeds for 4 envs"):
        env.reset(seed=[1, 2, 3])


def test_unseeded_workers_do_not_share_numpys_global_generator(pool):
    class Lottery(Clock):
        def draw(self):
            return np.random.random()

    assert len(set(pool(Lottery, 2, 1).call("draw"))) == 2


@pytest.mark.parametrize("source", [Clock, Clocks])
def test_results_survive_envs_that_reuse_their_buffers(pool, source):
    env = pool(source, autoreset_mode=AutoresetMode.SAME_STEP)
    first = env.reset()[0]
    observations, _, terminated, _, info = env.step([0, 0, 1, 0])
    for _ in range(3):
        env.step([1, 1, 1, 1])
    assert first.tolist() == [[0, 0]] * 4
    assert observations.tolist() == [[0, 1], [0, 1], [1, 0], [0, 1]]
    assert terminated.tolist() == info["_final_obs"].tolist() == [False, False, True, False]
    assert info["final_obs"][2].tolist() == [0, 1] and info["final_obs"][0] is None
    if source is Clock:
        assert (info["step"][2], info["final_info"]["step"][2]) == (0, 1)


@pytest.mark.parametrize("shared", [True, False])
def test_nested_spaces_travel_by_key_through_memory_or_pipes(pool, monkeypatch, recwarn, shared):
    if not shared:
        monkeypatch.setattr("os.posix_fallocate", no_space)
    env = pool(Nested, autoreset_mode=AutoresetMode.SAME_STEP)
    assert env.reset()[0] in env.observation_space
    actions = {"pair": (np.array([-2, -1, 0, 1]), np.full((4, 1), 0.5)), "word": ("a", "bb", "ccc", "dddd")}
    observations = env.step(actions)[0]
    assert observations in env.observation_space
    assert observations["echo"]["word"] == actions["word"]
    assert observations["echo"]["pair"][0].tolist() == [-2, -1, 0, 1]
    assert observations["wide"].tolist() == [2**61 + 1] * 4
    final = env.step(actions)[4]["final_obs"][3]
    assert (final["echo"]["word"], final["image"].tolist(), final["image"].dtype) == ("dddd", [[2, 2]] * 2, np.uint8)
    assert sum("use pipes" in str(warning.message) for warning in recwarn) == (not shared)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (
            {"lidar": np.zeros(1, np.uint8)},
            r'env 2: observation\["lidar"\] has shape \(1,\), but its space says \(3,\)',
        ),
        ({"radar": np.zeros(3, np.uint8)}, r'env 2: observation\["lidar"\] is missing'),
        ({"lidar": np.full(3, 0.5)}, "holds 0.5, but its space says uint8"),
        ({"lidar": np.full(3, 300)}, "do not fit its space's uint8"),
    ],
)
def test_a_wrong_observation_is_named(pool, observation, message):
    class Lidar(Clock):
        observation_space = spaces.Dict(lidar=spaces.Box(0, 9, (3,), np.uint8))

        def reset(self, *, seed=None, options=None):
            return observation if seed == 2 else {"lidar": [1, 2, 3]}, {}

    with pytest.raises(EnvFault, match=message):
        pool(Lidar).reset(seed=0)


def test_wrong_actions_are_refused_and_do_no_harm(pool):
    env = pool(Clock)
    env.reset()
    with pytest.raises(UsageError, match=r"action has shape \(1,\)"):
        env.step([0])
    assert env.step([0] * 4)[0].tolist() == [[0, 1]] * 4


@pytest.mark.parametrize("source", [Clock, lambda num_envs: gym.vector.SyncVectorEnv([Clock] * num_envs)])
def test_attributes_and_methods_of_plain_envs(pool, source):
    env = pool(source)
    env.set_attr("level", [1, 2, 3, 4])
    assert env.get_attr("level") == (1, 2, 3, 4)
    assert env.call("level_plus", 5, times=2) == (11, 12, 13, 14)
    assert [frame[0, 0, 0] for frame in env.render()] == [1, 2, 3, 4]
    with pytest.raises(AttributeError, match="action_masks"):
        env.call("action_masks")
    assert env.has_attr("level_plus") and not env.has_attr("action_masks")


def test_attributes_of_a_native_batch_are_split_by_row_or_shared(pool):
    env = pool(Clocks)
    assert np.array_equal(env.call("action_masks"), [[True, False]] * 4)
    env.set_attr("level", [1, 2, 3, 4])
    env.set_attr("gravity", 1.6)
    assert (env.get_attr("level"), env.get_attr("gravity")) == ((1, 2, 3, 4), (1.6,) * 4)
    with pytest.raises(UsageError, match="shared by the 2 envs"):
        env.set_attr("gravity", [1, 2, 3, 4])


def test_an_id_registered_by_the_script_is_known_to_the_workers(pool, monkeypatch):
    monkeypatch.setitem(gym.registry, "PoolClock-v0", gym.envs.registration.EnvSpec("PoolClock-v0", Clock))
    assert pool("PoolClock-v0").reset()[0].tolist() == [[0, 0]] * 4


def test_atari_final_observations_get_a_mask(pool):
    pytest.importorskip("ale_py")
    env = pool(maker_of("ALE/Pong-v5", {"max_num_frames_per_episode": 100}), 1, 2)
    assert env.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    env.reset(seed=[8, 3])
    *_, truncated, info = next(step for step in (env.step([0, 0]) for _ in range(50)) if step[3].any())
    assert np.array_equal(info["_final_obs"], truncated)
    assert info["final_obs"][truncated][0].shape == (4, 84, 84)


def test_infos_of_unlike_types_and_shapes_are_joined_without_loss():
    parts = [[{"x": 1, "path": np.zeros(1)}, {}], [{"x": 0.5, "path": np.zeros(2)}, {"deep": {"y": "a"}}]]
    info = infos.joined([infos.batched(part, 2) for part in parts], 2)
    assert info["x"].tolist() == [1, 0, 0.5, 0]
    assert [len(path) for path in info["path"][info["_path"]]] == [1, 2]
    assert infos.per_env(info, 4)[3] == {"deep": {"y": "a"}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Clock, 0, 1), "num_workers is 0"),
        (("CartPol-v1", 1, 1), "unknown env"),
        ((Clock(), 1, 1), "each worker must make its own"),
        ((lambda num_envs: Clocks(3), 1, 2), "of the size asked for"),
        ((partial(int, 3), 1, 1), "not a gymnasium.Env"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        ProcessVectorEnv(*arguments)
