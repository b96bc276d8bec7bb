"""What keeps a run exploring: staggered envs, held noise, a bonus for rare observations, and steered entropy."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from actorlearner.actor import acting
from actorlearner.actor.acting import HeldNoise
from actorlearner.algorithms.entropy import EntropySteering, largest_entropy
from actorlearner.algorithms.feeds.novelty import Novelty
from actorlearner.envs.identity import ActorIdentity
from actorlearner.launch.policies import first_policy
from tests import toys
from tests.commands import metrics
from tests.parts import plan_for, rollouts_of


def joined(rollouts, read):
    return np.concatenate([read(rollout) for rollout in rollouts])


def clocks(rollouts):
    return joined(rollouts, lambda rollout: next(iter(rollout.obs.values()))[:-1, :, 1])


@pytest.mark.parametrize(("steps", "count"), [(1_000_000, 30), (3200, 13)], ids=["short episodes", "long episodes"])
def test_envs_with_episodes_of_one_length_do_not_stay_in_step(steps, count):
    plan = plan_for(env=partial(toys.Counting, 100), envs_per_actor=8, steps=steps)
    rollouts = rollouts_of(plan, count=count)
    phases = np.sort(clocks(rollouts)[-1])
    assert np.diff(phases, append=phases[0] + 100).max() < 25
    assert {int(length) for rollout in rollouts for length in rollout.episodes.get("length", ())} == {100}
    cuts = np.argwhere(joined(rollouts, lambda rollout: rollout.truncated))
    assert 6 <= len(cuts) == len(set(cuts[:, 1]))  # one for each env at most, and none is a termination
    assert set(clocks(rollouts)[joined(rollouts, lambda rollout: rollout.terminated)]) == {99}


def test_a_cut_episode_bootstraps_from_its_true_last_observation():
    rollouts = rollouts_of(plan_for(env=partial(toys.Counting, 30)), count=8)
    cut = joined(rollouts, lambda rollout: rollout.truncated)
    after = joined(rollouts, lambda rollout: next(iter(rollout.map(torch.from_numpy).next_obs.values()))[..., 1])
    assert cut.any() and np.array_equal(after[cut], clocks(rollouts)[cut] + 1)


@pytest.mark.parametrize("options", [{"env": partial(toys.Counting, 30), "stagger": False}, {"env": toys.Counting}])
def test_nothing_is_cut_if_that_is_turned_off_or_episodes_fit_in_a_rollout(options):
    assert not any(rollout.truncated.any() for rollout in rollouts_of(plan_for(**options), count=10))


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_early_noise_is_held_and_keeps_its_distribution(algo, fast):
    def actions(**options):
        shape = {"envs_per_actor": 64, "rollout_length": 200, "replay_start": 1}
        plan = plan_for(env=partial(toys.Steered, 1000), algo=algo, fast=fast, **shape | options)
        return rollouts_of(plan)[0].actions["continuous"][..., 0]

    def correlation(values):
        return np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]

    held, white = actions(), actions(held_noise_steps=0)
    assert correlation(held) > 0.5 and abs(correlation(white)) < 0.05
    assert held.std() == pytest.approx(white.std(), rel=0.1)
    assert abs(correlation(held.T)) < 0.15  # each env has its own


def test_held_noise_ends_with_its_share_of_a_time_limit(monkeypatch):
    noise = HeldNoise(plan_for(env=toys.Steered, steps=10**9, max_seconds=1000).config, 0)
    noise.begin(0)
    assert noise.next_seed() is not None
    monkeypatch.setattr(acting, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 300))
    noise.begin(0)
    assert noise.next_seed() is None


def test_the_envs_of_different_ranks_are_cut_at_different_steps():
    plan = plan_for(env=partial(toys.Counting, 100), envs_per_actor=1, learners=4, algo="a2c")
    ends = {clocks(rollouts_of(plan, count=26, identity=ActorIdentity(rank=rank)))[-1, 0] for rank in range(4)}
    assert len(ends) == 4


class Lock(gym.Env):
    """Pays only for twelve right choices in a row, and a wrong one ends the episode."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.depth = 0
        return 0, {}

    def step(self, action):
        right = action == self.depth**2 % 3
        self.depth += right
        return int(self.depth), float(self.depth == 12), bool(self.depth == 12 or not right), False, {}


def test_the_defaults_find_a_reward_that_chance_would_not_and_report_only_the_envs_pay(train):
    run = train(env=Lock, steps=20_000, threads=1, test_episodes=0).run_dir
    assert actorlearner.evaluate(run, episodes=2).mean_return == 1
    assert 0 < metrics(run)[-1]["episode/return"] <= 1


def test_the_bonus_favours_rare_observations_adds_up_to_nothing_and_ends_for_good():
    plan = plan_for(env=Lock, rollout_length=64)
    rollout, novelty = rollouts_of(plan)[0], Novelty(2.0, first_policy(plan).spaces.leaves)
    reward, depth = -np.ones_like(rollout.reward), next(iter(rollout.obs.values()))[:-1].reshape(64, 4)
    bonus = novelty.added(rollout, reward, 0.0) - reward
    assert bonus[depth == 0].max() < bonus[depth == 1].min() < bonus[depth == 2].min()
    assert bonus.mean() == pytest.approx(0, abs=1e-5) and bonus.std() == pytest.approx(2, rel=0.01)
    for progress in (0.3, 0.1):  # a resume with more steps goes back
        assert np.array_equal(novelty.added(rollout, reward, progress), reward)


@pytest.mark.parametrize(
    ("values", "ends"), [([0], False), ([-1, -100], False), ([0, 1], True), ([0, -1, -2, -3], True)], ids=str
)
def test_the_bonus_ends_once_the_rewards_tell_the_way(values, ends):
    plan = plan_for(env=Lock)
    rollout, novelty = rollouts_of(plan)[0], Novelty(2.0, first_policy(plan).spaces.leaves)
    rollout = replace(rollout, reward=np.resize(np.float32(values), rollout.reward.shape))
    rewards = [novelty.added(rollout, rollout.reward, 0.0) for _ in range(6)]
    assert np.array_equal(rewards[-1], rollout.reward) == ends


def test_there_is_little_bonus_where_all_observations_are_equally_common():
    plan = plan_for(env=partial(toys.Sampled, spaces.Discrete(4)), rollout_length=256)
    rollout, novelty = rollouts_of(plan)[0], Novelty(2.0, first_policy(plan).spaces.leaves)
    assert novelty.added(rollout, np.ones_like(rollout.reward), 0.0).std() < 0.4


def test_the_entropys_weight_rises_while_a_policy_is_too_certain_and_is_the_given_one_at_the_end():
    steering = EntropySteering(0.5, 0.003, torch.device("cpu"))

    def weight_after(entropy, progress):
        for _ in range(100):
            steering.update(torch.tensor(entropy), progress)
        return 0.003 * float(steering.factor)

    assert weight_after(0.9, 0.0) == pytest.approx(0.003)
    assert weight_after(0.1, 0.1) == pytest.approx(0.3)
    assert weight_after(0.0, 0.9) == weight_after(0.0, 0.1) == pytest.approx(0.003)


def test_the_largest_entropy_counts_only_legal_actions():
    plan = plan_for(env=partial(toys.Masked, (5, 4)))
    rollout = rollouts_of(plan)[0]
    mask = np.broadcast_to([1, 0, 1, 1, 0, 0, 1, 1, 0], rollout.obs["action_mask"].shape).astype(bool)
    rollout = replace(rollout, obs=rollout.obs | {"action_mask": mask})
    assert largest_entropy(first_policy(plan).spaces.actions, rollout) == pytest.approx(np.log(3 * 2))


def test_an_entropy_weight_that_is_given_is_kept():
    assert plan_for(env=toys.Toy).config.options()["entropy_target"]
    assert plan_for(env=toys.Toy, entropy_coef=0.01).config.options()["entropy_target"] is None
