"""What reaches a rollout at the ends of episodes, on every back end."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from actorlearner.envs.identity import ActorIdentity
from tests import toys
from tests.commands import metrics
from tests.parts import plan_for, rollouts_of


def vector(mode, env):
    return lambda num_envs: gym.vector.SyncVectorEnv([env] * num_envs, autoreset_mode=mode)


def transitions(rollouts, slot, key="observation"):
    """(observation, true successor) of each real step."""
    found = []
    for rollout in rollouts:
        successors = rollout.obs[key][1:].copy()
        successors[tuple(rollout.final_index.T)] = rollout.final_obs[key]
        found += [
            (tuple(rollout.obs[key][t, slot]), tuple(successors[t, slot])) for t in rollout.valid[:, slot].nonzero()[0]
        ]
    return found


def expected(count, length=3):
    return [((n // length, n % length), (n // length, n % length + 1)) for n in range(count)]


THREE = partial(toys.Counting, length=3, truncates=True)
BACK_ENDS = {
    "loop": {"env": THREE},
    "double-buffered": {"env": THREE, "double_buffer": True},
    "process": {"env": THREE, "env_backend": "process", "env_workers": 2},
    "process, double-buffered": {"env": THREE, "env_backend": "process", "env_workers": 2, "double_buffer": True},
    **{mode.name: {"env": vector(mode, THREE)} for mode in AutoresetMode},
}


@pytest.mark.parametrize("name", BACK_ENDS)
def test_every_back_end_gives_the_same_real_transitions(name):
    rollouts = rollouts_of(plan_for(**BACK_ENDS[name]), count=3)
    for slot in range(4):
        assert transitions(rollouts, slot) == expected(18 if name == "NEXT_STEP" else 24)
    for rollout in rollouts:
        assert set(rollout.episodes["return"]) == set(rollout.episodes["length"]) == {3}
        assert set(rollout.episodes["info/depth"]) == {3}
        assert set(rollout.episodes["info/nested/half"]) == {0.5}


@pytest.mark.parametrize("algo", ["impala", "dqn"])
def test_filler_steps_are_not_counted_or_replayed(train, algo):
    result = train(env=vector(AutoresetMode.NEXT_STEP, THREE), algo=algo, envs_per_actor=4, rollout_length=8, steps=240)
    assert (result.env_steps, result.rollouts["trained"]) == (240, 10)
    assert metrics(result.run_dir)[-1].get("replay/transitions", 240) == 240


@pytest.mark.parametrize("backend", ["sync", "process"])
def test_an_env_that_reuses_its_arrays_is_stored_truly(backend):
    plan = plan_for(env=partial(toys.InPlace, length=3, truncates=True), env_backend=backend, envs_per_actor=2)
    assert transitions(rollouts_of(plan, count=2), 1, "clock") == expected(16)


@pytest.mark.parametrize("backend", ["native", "process"])
def test_dense_final_observations_need_no_mask_and_no_partial_reset(backend):
    rollouts = rollouts_of(plan_for(env=toys.Dense, env_backend=backend), count=2)
    for slot in range(4):
        assert transitions(rollouts, slot) == expected(16, 3 + slot)
    assert all((each.episodes["return"] == 3 + each.episodes["slot"]).all() for each in rollouts)


@pytest.mark.parametrize(
    ("losses", "score", "terminated", "truncated"), [((2, 5), 80, [1, 4], [7]), ((2, 6, 7), 70, [1, 5, 6], [])]
)
def test_lost_lives_end_learning_but_the_score_is_the_whole_games(train, losses, score, terminated, truncated):
    options = {"env": partial(toys.Lives, losses), "terminal_on_life_loss": True, "reward_max": 1}
    (rollout,) = rollouts_of(plan_for(**options))
    assert rollout.terminated[:, 0].nonzero()[0].tolist() == terminated
    assert rollout.truncated[:, 0].nonzero()[0].tolist() == truncated
    assert train(**options, steps=2000).mean_return_100 == score


def test_no_return_is_logged_before_an_episode_ends(train):
    result = train(
        env=partial(toys.Toy, 200), envs_per_actor=2, rollout_length=16, stagger=False, steps=600, report_seconds=1e-6
    )
    assert [row["env_steps"] for row in metrics(result.run_dir) if "episode/return" in row] == [416]
    assert train(env=partial(toys.Toy, 200), envs_per_actor=2, steps=100).mean_return_100 is None


def test_every_env_of_every_actor_and_rank_has_its_own_seed():
    config = plan_for(env=toys.Toy, learners=3).config
    firsts = [ActorIdentity(actor, rank).first_seed(config) for actor in range(5) for rank in range(3)]
    assert len({first + slot for first in firsts for slot in range(4)}) == 60
    (rollout,) = rollouts_of(plan_for(env="CartPole-v1", env_backend="sync", double_buffer=True))
    assert len(np.unique(rollout.obs["observation"][0], axis=0)) == 4


def test_keywords_wrappers_and_the_place_reach_the_env():
    seen = {}

    def make(length, rank, actor_id, device):
        seen.update(rank=rank, actor_id=actor_id, device=device)
        return toys.Toy(length)

    wrappers = [{"wrapper": "gymnasium.wrappers:TimeLimit", "max_episode_steps": 2}]
    (rollout,) = rollouts_of(plan_for(env=make, env_kwargs={"length": 4}, wrappers=wrappers))
    assert set(rollout.episodes["length"]) == {2}
    assert seen == {"rank": 0, "actor_id": 0, "device": "cpu"}


def test_global_generators_differ_between_actors_and_repeat_with_the_seed(train, tmp_path):
    class Drawing(toys.Toy):
        def __init__(self, actor_id):
            super().__init__()
            self.path = tmp_path / f"actor-{actor_id}"

        def close(self):
            if self.t or self.episode:
                self.path.write_text(f"{random.random()} {np.random.random()} {torch.rand(()).item()}")

    drawn = []
    for _ in range(2):
        train(env=Drawing, actors=2, lag=0, envs_per_actor=1, steps=1)
        drawn.append([number for n in range(2) for number in (tmp_path / f"actor-{n}").read_text().split()])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 6


def test_an_id_that_the_script_registered_reaches_actors(train, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", lambda: toys.Toy(3)))
    assert train(env="Mine-v0", actors=1, steps=1).mean_return_100 == 3
