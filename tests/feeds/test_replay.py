from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from actorlearner import UsageError
from actorlearner.algorithms.feeds.sum_tree import SumTree
from actorlearner.policy.step import TorchRunner
from tests import toys
from tests.commands import metrics
from tests.envs.test_episodes import vector
from tests.parts import plan_for, rollouts_of, stir, trainer_for

DQN = {
    "algo": "dqn",
    "replay_start": 1,
    "replay_size": 200,
    "minibatch_size": 64,
    "normalise_observations": False,
    "n_step": 3,
    "normalise_rewards": False,
}


def test_only_filled_slots_are_drawn_as_often_as_their_priorities_say():
    rng, tree = np.random.default_rng(0), SumTree(300)
    for _ in range(500):
        tree.set(rng.permutation(37), 10 ** rng.uniform(-8, 6, 37))
    assert tree.find(np.array([0, np.nextafter(1, 0), 1])).max() < 37
    counts = np.bincount(tree.find(rng.random(100_000)), minlength=300)
    assert not counts[37:].any()
    assert counts / 100_000 == pytest.approx(tree.weights[:300] / tree.total, abs=0.01)


@given(st.lists(st.just(0.0) | st.floats(1e-8, 1e6), min_size=1, max_size=99).filter(any), st.floats(0, 1))
def test_the_tree_finds_what_a_cumulative_sum_finds(weights, share):
    tree = SumTree(len(weights))
    tree.set(np.arange(len(weights)), np.array(weights))
    (found,) = tree.find(np.array([share]))
    assert weights[found] > 0
    assert sum(weights[:found]) - 1e-6 <= share * sum(weights) <= sum(weights[: found + 1]) + 1e-6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("truncates", [True, False])
def test_n_step_targets_stop_at_the_episodes_end_after_the_ring_has_wrapped(mode, truncates):
    plan = plan_for(env=vector(mode, partial(toys.Counting, 5, truncates)), gamma=0.5, **DQN)
    learner = trainer_for(plan)
    stir(learner.policy)
    for rollout in rollouts_of(plan, count=12):
        batch = next(learner.feed.batch(rollout, 0))
    now, then = batch.obs["observation"], batch.next_obs["observation"]
    steps = batch.last.int().argmax(0) + 1
    assert torch.equal(batch.terminated, (now[:, 1] + steps == 5) & (not truncates))
    assert torch.equal((then - now)[~batch.terminated], torch.stack([0.0 * steps, steps], 1)[~batch.terminated])
    assert set(steps.tolist()) == {1, 2, 3}
    dqn = learner.algorithm
    best = dqn.action_values(dqn.policy.evaluate(batch.next_obs))[0].argmax(1, keepdim=True)
    judged = dqn.action_values(dqn.policy.evaluate(batch.next_obs, dqn.target))
    bootstrap = judged[0].gather(1, best)[:, 0] * ~batch.terminated
    torch.testing.assert_close(dqn.targets(batch), 2 * (1 - 0.5**steps) + 0.5**steps * bootstrap)


def test_a_late_priority_for_an_overwritten_row_is_ignored_and_weights_undo_the_bias():
    plan = plan_for(env=toys.Counting, prioritised=True, priority_beta=0.5, **DQN)
    feed, rollouts = trainer_for(plan).feed, rollouts_of(plan, count=8)
    for rollout in rollouts:
        feed.buffer.add(rollout, 1.0)
    fresh = np.flatnonzero(feed.buffer.successor >= 0)
    fresh = feed.buffer.serials(fresh).max()
    feed.buffer.prioritise(np.array([0, fresh]), np.array([1e6, 100.0]))
    assert feed.buffer.tree.weights.max() == 100
    assert sorted(set(next(feed.batch(rollouts[0], 0)).weights.tolist())) == pytest.approx([0.1, 1])
    assert sorted(set(next(feed.batch(rollouts[0], 1)).weights.tolist())) == pytest.approx([0.01, 1])


def test_a_rollout_that_is_only_stored_earns_no_updates_but_is_sampled():
    plan = plan_for(env=toys.Toy, updates_per_step=0.25, **DQN)
    feed, (stored, played) = trainer_for(plan).feed, rollouts_of(plan, count=2)
    stored.reward[:] = 7
    feed.store(stored)
    samples = list(feed.batch(played, 0))
    assert len(samples) == (played.valid.sum() - 1) // 4
    assert set(samples[0].reward.tolist()) == {1, 7}


def test_frames_are_stored_once_and_come_back_whole():
    env = partial(toys.Sampled, toys.image(84, 84, 1), length=40)
    plan = plan_for(env=env, transforms=["stack=4"], stagger=False, **DQN | {"replay_size": 2000})
    buffer = trainer_for(plan).feed.buffer
    for number, rollout in enumerate(rollouts_of(plan, count=70)):
        rollout.reward[:] = number * 32 + np.arange(1, 33).reshape(8, 4)  # by which its steps are found again
        buffer.add(rollout, 1.0)
        places = np.argsort(buffer.steps["reward"])[-32:].reshape(8, 4)
        assert np.array_equal(buffer.observations(places)["observation"], rollout.obs["observation"][:-1])
        after, goes_on = buffer.observations(buffer.successor[places])["observation"], ~rollout.terminated
        assert np.array_equal(after[goes_on], rollout.obs["observation"][1:][goes_on])
    assert sum(array.nbytes for _, array in buffer.arrays()) / buffer.transitions < 8500


@pytest.mark.parametrize("length", [1, 16])
def test_an_atari_transition_takes_under_8_kb(length):
    pytest.importorskip("ale_py")
    plan = plan_for(env="ALE/Pong-v5", algo="dqn", rollout_length=length, replay_size=600, replay_start=1)
    buffer = trainer_for(plan).feed.buffer
    for rollout in rollouts_of(plan, count=170 // length):
        buffer.add(rollout, 1.0)
    assert sum(array.nbytes for _, array in buffer.arrays()) / buffer.transitions < 8000


@pytest.mark.parametrize(("actors", "lag"), [(0, "free"), (1, 1), (3, "free")])
def test_the_ratio_of_updates_to_steps_holds_with_any_number_of_actors(train, actors, lag):
    options = {"envs_per_actor": 64, "rollout_length": 2, "updates_per_step": 4 / 64, "replay_start": 512}
    result = train(env=toys.Toy, algo="dqn", actors=actors, lag=lag, steps=2560, prioritised=True, **options)
    assert result.updates == (result.env_steps - 512) * 4 / 64


@pytest.mark.parametrize("fast", [True, False])
def test_epsilon_falls_on_its_schedule_or_is_spread_over_the_envs(train, fast):
    options = {"epsilon_fraction": 0.5, "epsilon_end": 0.2, "envs_per_actor": 4, "report_seconds": 1e-6}
    rows = metrics(train(env=toys.Toy, algo="dqn", steps=128, rollout_length=8, **options).run_dir)
    assert [row["schedule/epsilon"] for row in rows] == pytest.approx([1, 0.6, 0.2, 0.2])
    plan = plan_for(env=toys.Toy, algo="dqn", exploration="spread", rollout_length=2000, fast=fast)
    policy = trainer_for(plan).policy
    assert TorchRunner(policy, np.linspace(0, 1, 8), 0).epsilons(None) == pytest.approx(0.4 ** np.arange(1, 9))
    (rollout,) = rollouts_of(plan, policy)
    chosen = rollout.actions["discrete"][..., 0]
    assert (chosen != np.median(chosen)).mean(0) == pytest.approx(0.4 ** np.linspace(1, 8, 4) / 2, abs=0.03)


def test_a_buffer_that_cannot_fit_is_refused_with_its_size(train):
    with pytest.raises(UsageError, match=r"needs [\d,.]+ GB"):
        train(env=toys.Large, algo="dqn", replay_size="1G")


def test_rewards_are_stored_raw_and_sampled_on_one_scale():
    plan = plan_for(env=toys.Toy, **DQN | {"normalise_rewards": True})
    feed, rollouts = trainer_for(plan).feed, rollouts_of(plan, count=2)
    early = next(feed.batch(rollouts[0], 0)).reward
    rollouts[1].reward[:, 1:] *= 50
    late = next(feed.batch(rollouts[1], 0))
    assert set(feed.buffer.steps["reward"][feed.buffer.successor >= 0].tolist()) == {1, 50}
    assert late.reward.min() < early.min() / 10
    assert late.reward.unique().tolist() == pytest.approx([late.reward.min().item() * n for n in (1, 50)])
