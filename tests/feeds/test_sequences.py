"""Replay gives a recurrent core the steps that came before each transition, and no others."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from actorlearner import UsageError
from actorlearner.data.rollout import stack
from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs.identity import ActorIdentity
from tests import toys
from tests.envs.test_episodes import vector
from tests.games import toy_games
from tests.games.test_rollouts import collecting, received
from tests.parts import plan_for, rollouts_of, stir, tensors, trainer_for
from tests.tensor.envs import in_tensors

DQN = {"algo": "dqn", "core": "gru", "core_size": 8, "hidden": [8], "minibatch_size": 64, "n_step": 3, "burn_in": 3}
DQN |= {"replay_start": 1, "replay_size": 2000, "updates_per_step": 0.25, "normalise_rewards": False, "stagger": False}
RANDOM = partial(toys.Sampled, toys.box(2))  # no observation comes twice, and episodes end in both ways
LONG = partial(toys.Sampled, toys.box(2), length=30)


class Spoiled(toys.Sampled):
    """Gives a NaN now and then, whose step is left out."""

    def __init__(self):
        super().__init__(toys.box(2), length=30)

    def reward(self, action):
        return np.nan if self.np_random.random() < 0.1 else 0.0


def names(obs):
    return [row.numpy().tobytes() for row in obs["observation"]]


@torch.no_grad()
def values_step_by_step(policy, rollouts):
    """Returns the value of each observation, by its name, with the state that met it in the actor."""
    found = {}
    for rollout in (tensors(each.map(as_array)) for each in rollouts):
        state = rollout.state
        for t, valid in enumerate(rollout.valid):
            now, after = ({key: array[t] for key, array in obs.items()} for obs in (rollout.obs, rollout.next_obs))
            output = policy(now, state)
            pairs = zip(names(after), policy(after, output.state).values.tolist(), strict=True)
            found |= itertools.compress(pairs, valid & ~rollout.terminated[t])
            found |= itertools.compress(zip(names(now), output.values.tolist(), strict=True), valid)
            state = output.state * ~rollout.resets[t, :, None]
    return found


def assert_remembers(trainer, rollouts):
    """Feeds the rollouts, and checks every sample against the actor. Returns the samples."""
    policy = trainer.policy
    expected = values_step_by_step(policy, rollouts)
    samples = [sample for rollout in rollouts for sample in trainer.feed.batch(rollout, 0)]
    assert len(samples) > 10
    for sample in (each.unrolled(policy) for each in samples):
        goes_on = ~sample.terminated
        next_values = [expected[name] for name in itertools.compress(names(sample.next_obs), goes_on)]
        np.testing.assert_allclose(
            sample.evaluate(policy).values.detach(), [expected[name] for name in names(sample.obs)], atol=1e-4
        )
        np.testing.assert_allclose(sample.evaluate_next(policy).values.detach()[goes_on], next_values, atol=1e-4)
    return samples


def prepared(count=8, **options):
    plan = plan_for(**DQN | options)
    trainer = trainer_for(plan)
    return trainer, rollouts_of(plan, stir(trainer.policy), count), plan


CASES = {
    "both endings": {"env": RANDOM},
    "filler rows": {"env": vector("NextStep", RANDOM)},
    "steps with a NaN": {"env": Spoiled},
    "long episodes": {"env": LONG, "core": "lstm", "core_layers": 2, "separate_critic": True},
    "no burn-in": {"env": LONG, "burn_in": 0, "n_step": 1},
    "rollouts of one step": {"env": LONG, "rollout_length": 1, "count": 40, "minibatch_size": 8},
    "rollouts beyond a minibatch": {"env": LONG, "minibatch_size": 3},
    "overwritten rows": {"env": LONG, "replay_size": 64, "count": 12},
    "overwritten priorities": {"env": RANDOM, "replay_size": 70, "prioritised": True},
    "a tensor env": {"env": in_tensors(RANDOM), "env_backend": "tensor"},
}


@pytest.mark.parametrize("name", CASES)
def test_each_observation_meets_the_state_that_it_met_in_the_actor(name):
    assert_remembers(*prepared(**CASES[name])[:2])


def test_no_sequence_reaches_back_to_frames_that_were_overwritten():
    env = partial(toys.Sampled, toys.image(6, 6, 1))
    trainer, rollouts, _ = prepared(20, env=env, transforms=["stack=4"], replay_size=400, burn_in=12)
    assert_remembers(trainer, rollouts)
    assert trainer.feed.buffer.transitions < 250  # the frames ran out before the rows did


@pytest.mark.parametrize("game", [toy_games.TurnCrowd, toy_games.Crowd])
def test_each_agent_of_a_game_remembers_its_own_moves(game):
    options = DQN | {"env": partial(game, {}), "max_agents": 3, "envs_per_actor": 2, "rollout_length": 4}
    trainer = trainer_for(plan_for(**options))
    trainer.policy.network.towers[0].branches[0].encoder[0].weight.data *= 1e-4  # its observations count to 20,000
    with collecting(lambda policy: trainer.policy, **options) as (collector, _):
        assert_remembers(trainer, [batch["main"] for batch in received(collector, 16)])


def test_a_sequence_stops_where_a_rollout_was_lost_or_an_actor_replaced():
    trainer, own, plan = prepared(7, env=LONG)
    other = rollouts_of(plan, trainer.policy, 3, ActorIdentity(incarnation=1))
    assert_remembers(trainer, [own[0], own[2], stack(own[3:5]), other[1], other[2], own[6]])


def around_each_step(count, **options):
    """Returns the rollouts of one env, and the minibatch of one sequence that each of their steps draws."""
    trainer, rollouts, _ = prepared(count, envs_per_actor=1, **options)
    feed = trainer.feed
    for rollout in rollouts:
        feed.store(rollout)
    feed.buffer.sample = lambda shape, rng: np.flatnonzero(feed.buffer.successor >= 0).reshape(shape)
    return rollouts, feed._sampler.draw(feed.buffer, feed.buffer.transitions, 1)


@pytest.mark.parametrize(("burn_in", "size"), [(3, 8), (11, 8), (3, 4)])
def test_steps_are_learned_equally_often_whatever_the_time_limits(burn_in, size):
    _, samples = around_each_step(5, env=partial(toys.Counting, 4, True), burn_in=burn_in, minibatch_size=size)
    counts = Counter(4 * episode + t for sample in samples for episode, t in sample.obs["observation"].tolist())
    assert sorted(counts) == list(range(40))
    assert {counts[step] for step in range(3, 35)} == {size}  # the first and the last sequence are shorter


def test_a_stored_state_is_burned_in_before_the_steps_that_are_learned():
    rollouts, samples = around_each_step(3, env=partial(toys.Counting, 100), minibatch_size=8)
    found = set()
    for sample in samples:
        start = int(sample.sequences.obs["observation"][0, 1])
        assert np.array_equal(sample.sequences.state, rollouts[start // 8].state)
        found.add((start, *sample.obs["observation"][[0, -1], 1].int().tolist()))
    assert found == {(0, 0, 2), (0, 3, 10), (8, 11, 18), (16, 19, 23)}


def test_targets_add_n_rewards_and_bootstrap_from_a_target_network_with_memory():
    trainer, rollouts, _ = prepared(env=partial(toys.Sampled, toys.box(2), None, lambda action: 1), gamma=0.5)
    dqn = trainer.algorithm
    dqn.target.load_state_dict(trainer.policy.network.state_dict())
    expected = values_step_by_step(trainer.policy, rollouts)
    dqn.target.output.weight[:-1] = dqn.target.output.bias[:-1] = 0  # every action is then worth the state's value
    sample = [sample for rollout in rollouts for sample in trainer.feed.batch(rollout, 0)][-1]
    stir(trainer.policy)
    steps = sample.last.int().argmax(0) + 1
    bootstrap = torch.tensor([expected.get(name, 0) for name in names(sample.next_obs)]) * ~sample.terminated
    assert set(steps.tolist()) == {1, 2, 3}
    torch.testing.assert_close(dqn.targets(sample.unrolled(dqn.policy)), 2 * (1 - 0.5**steps) + 0.5**steps * bootstrap)


def test_a_sequence_is_drawn_by_its_steps_priorities_and_its_weight_undoes_that():
    options = {"envs_per_actor": 1, "burn_in": 0, "prioritised": True, "priority_alpha": 1, "priority_beta": 1}
    trainer, rollouts, _ = prepared(2, env=partial(toys.Counting, 100), **options)
    feed = trainer.feed
    feed.store(rollouts[0])
    for sample in feed.batch(rollouts[1], 0):
        sample.errors.append(1 + 16 * (sample.obs["observation"][:, 1] == 12))
    feed.after_update()
    samples = list(feed._sampler.draw(feed.buffer, 4, 1))
    is_late = torch.cat([sample.obs["observation"][:, 1] >= 8 for sample in samples])
    assert is_late.float().mean() == pytest.approx(3 / 4, abs=0.02)
    torch.testing.assert_close(torch.cat([sample.weights for sample in samples]), torch.where(is_late, 1 / 3, 1))


def test_a_saved_buffer_keeps_its_states_and_gives_the_same_samples():
    trainer, rollouts, plan = prepared(env=LONG, save_replay=True, replay_size=100)
    for rollout in rollouts[:-1]:
        list(trainer.feed.batch(rollout, 0))
    resumed = trainer_for(plan)
    resumed.load_state_dict(trainer.state_dict())
    ours, theirs = ([each.sequences[:-1] for each in one.feed.batch(rollouts[-1], 0)] for one in (trainer, resumed))
    assert len(ours) == 8
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_one_state_is_stored_for_each_rollout_that_is_still_there_and_none_without_a_core():
    trainer, rollouts, _ = prepared(30, env=LONG, replay_size=320)
    for rollout in rollouts:
        trainer.feed.store(rollout)
    buffer = trainer.feed.buffer
    assert buffer.state()["streams.states"].shape == (buffer.transitions / 8, 8)
    plain = trainer_for(plan_for(env=LONG, algo="dqn")).feed.buffer
    assert not any(name.startswith("streams") for name in plain.state())


def test_hindsight_is_refused_with_a_core():
    with pytest.raises(UsageError, match=r"--hindsight.*--core"):
        plan_for(env="bench/goal_envs.py:BitFlipping", hindsight=True, **DQN)
