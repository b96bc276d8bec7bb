"""A game's moves become the transitions that its rules imply."""

from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from actorlearner.actor.games.collecting import GameCollector
from actorlearner.actor.inference.local import PolicyGroup
from actorlearner.envs import calls
from actorlearner.envs.identity import ActorIdentity
from actorlearner.errors import EnvFault
from actorlearner.launch.policies import first_policy
from actorlearner.policy.weights import whole_weights
from actorlearner.transport import rollouts, wire
from tests.games import toy_games as toys
from tests.parts import plan_for, stir, tensors


@contextmanager
def collecting(change=lambda policy: policy, **options):
    plan = plan_for(**options)
    policies = {name: change(first_policy(plan, name)) for name in plan.policy_spaces}
    with closing(GameCollector(plan.config, ActorIdentity(), PolicyGroup(policies, plan.config))) as collector:
        yield collector, policies


def received(collector, count=1):
    """Returns rollouts as a learner would get them, so that they have passed its checks."""
    sent = [wire.encode(rollouts.pack(collector.rollouts(0), collector.specs)) for _ in range(count)]
    return [rollouts.unpack(wire.decode(frames), collector.specs, 0) for frames in sent]


def steps(batches, policy="main"):
    """Returns each valid step as (observation, reward, ending, successor), column by column."""
    found = []
    for rollout in (batch[policy] for batch in batches):
        seen, successors = rollout.obs["observation"][..., 0], rollout.next_obs["observation"][..., 0]
        for column, t in np.argwhere(rollout.valid.T):
            place = t, column
            ending = "terminated" if rollout.terminated[place] else "truncated" if rollout.truncated[place] else None
            found.append(
                (seen[place], rollout.reward[place], ending, None if rollout.terminated[place] else successors[place])
            )
    return found


@pytest.mark.parametrize("length", [1, 2, 3, 8])
def test_the_loser_gets_its_minus_one_on_its_own_last_move(length):
    with collecting(env=toys.Race, policy_map="separate", envs_per_actor=1, rollout_length=length) as (collector, _):
        batches = received(collector, 12)
    assert steps(batches, "first")[:9] == [(0, 0, None, 2), (2, 0, None, 4), (4, 1, "terminated", None)] * 3
    assert steps(batches, "second")[:6] == [(1, 0, None, 3), (3, -1, "terminated", None)] * 3


def test_an_agent_that_never_moved_has_a_return_and_no_step():
    with collecting(env=partial(toys.Race, 1), policy_map="separate", envs_per_actor=1) as (collector, _):
        (batch,) = received(collector)
        collector.call_envs([calls.encode("lengthen", [2], {})])
        later = received(collector)
    assert steps([batch], "first") == [(0, 1, "terminated", None)] * 8
    assert not batch["second"].valid.any()
    assert batch["second"].episodes["return"].tolist() == [-1] * 8
    assert batch["second"].episodes["length"].tolist() == [0] * 8
    assert set(steps(later, "second")) == {(1, 1, "terminated", None)}  # none of what it lost before leaks into these


def test_one_agent_is_truncated_while_another_goes_on():
    with collecting(env=toys.Shifts, policy_map="separate", envs_per_actor=1) as (collector, _):
        batches = received(collector)
    assert steps(batches, "early") == [(0, 1, None, 1), (1, 1, "truncated", 2)] * 2
    assert steps(batches, "late") == [(0, 1, None, 1), (1, 1, None, 2), (2, 1, None, 3), (3, 1, "terminated", None)] * 2


@pytest.mark.parametrize("length", [1, 3, 16])
@pytest.mark.parametrize("game", [toys.Crowd, toys.TurnCrowd])
def test_every_transition_of_a_random_crowd_arrives_once(game, length):
    books = {}
    env = lambda env_index: game(books, env_index)  # noqa: E731
    with collecting(env=env, max_agents=3, envs_per_actor=3, rollout_length=length) as (collector, _):
        batches = received(collector, 160 // length)
    found = steps(batches)
    actions = np.concatenate([each["main"].actions["discrete"][..., 0].T[each["main"].valid.T] for each in batches])
    for (seen, reward, ending, successor), action in zip(found, actions, strict=True):
        entry = books.pop(seen)
        assert (action, reward, ending) == (entry["action"], entry["reward"], entry["ending"])
        assert entry["next"] in (successor, None)  # the books learn of a successor only when it is acted on
    assert len(found) > 200
    assert {ending for _, _, ending, _ in found} == {None, "terminated", "truncated"}
    assert len(books) <= 9  # the moves that are still open
    assert not any(entry["ending"] for entry in books.values())


@pytest.mark.parametrize(
    "options",
    [{}, {"core": "lstm"}, {"core": "gru", "fast": False, "separate_critic": True}, {"transforms": ["stack=3"]}],
    ids=str,
)
@pytest.mark.parametrize("game", [toys.Crowd, toys.TurnCrowd])
def test_a_dead_agents_slot_is_reused_with_a_clear_state(game, options):
    books = {}
    env = lambda env_index: game(books, env_index)  # noqa: E731

    def change(policy):  # so that the large numbers which it sees do not drown its memory
        policy.inputs[0].mean.fill_(110_000), policy.inputs[0].scale.fill_(1e-4)
        return stir(policy, 0.3)

    with collecting(change, env=env, max_agents=3, envs_per_actor=2, rollout_length=5, **options) as (collector, built):
        batches = [batch["main"] for batch in received(collector, 12)]
    policy, reused = built["main"], 0
    for rollout in batches:
        batch = tensors(rollout)
        outputs = policy.unroll(batch)
        torch.testing.assert_close(outputs.log_prob[batch.valid], batch.log_prob[batch.valid], atol=1e-5, rtol=1e-5)
        for t, column in np.argwhere(rollout.valid):
            seen = rollout.obs["observation"][t, column]
            if books[seen[-1]]["first"]:
                reused += t > 0
                assert (seen == seen[-1]).all()
                fresh = policy({"observation": torch.tensor(seen)[None]}, torch.zeros(1, policy.state_size)).values
                torch.testing.assert_close(outputs.values[t, column], fresh[0], atol=1e-5, rtol=1e-5)
        for (t, column), state in zip(rollout.final_index, batch.final_state, strict=True):
            upto = batch.head(t + 1)
            upto.truncated = upto.truncated.clone()
            upto.truncated[t] = False
            torch.testing.assert_close(policy.unroll(upto).state[column], state, atol=1e-5, rtol=1e-5)
    assert reused > 10


def always(action):
    @torch.no_grad()
    def change(policy):
        policy.network.output.bias[:2] = torch.tensor([0.0, 1e3] if action else [1e3, 0.0])
        return policy

    return change


def test_a_frozen_opponents_steps_are_never_trained_on_and_seats_rotate():
    with collecting(always(1), env=toys.Higher, self_play=True, rollout_length=64) as (collector, policies):
        past = {"main": {"weights": whole_weights(policies["main"]).snapshot()()}}
        always(0)(policies["main"])
        collector.set_opponents({"random": {"chance": 0, "policies": None}, "past": {"chance": 1, "policies": past}})
        (rollout,) = received(collector)[0].values()
    results = [outcome for name, outcome, is_test in rollout.results if not is_test]
    assert set(results) == {-1}
    assert not rollout.actions["discrete"][rollout.valid].any()
    assert rollout.reward[rollout.valid].tolist() == [-1] * len(results)  # so the tests have left no steps either
    assert abs(rollout.obs["observation"][:-1][rollout.valid].sum() - len(results) / 2) <= 2
    assert {(name, outcome) for name, outcome, is_test in rollout.results if is_test} == {("random", 0), ("random", -1)}


def test_a_tuple_of_agents_gets_each_its_own_reward():
    with collecting(env=toys.Pair, tuple_agents=True, rollout_length=6) as (collector, _):
        (rollout,) = received(collector)[0].values()
    assert rollout.valid.all()
    assert np.array_equal(rollout.reward, rollout.actions["discrete"][..., 0] + rollout.obs["observation"][:-1, :, 0])
    assert rollout.truncated.sum(1).tolist() == [0, 0, 8] * 2
    assert np.nansum(rollout.episodes["team_return"]) == rollout.reward.sum()


class KeepsTheDead(toys.Race):
    def _was_dead_step(self, action):
        pass


class DropsTheLiving(toys.Race):
    def win(self, winner):
        self.agents = []


class GivesNaN(toys.Race):
    def observe(self, agent):
        return np.array([np.nan if self.moves == 3 else 0], np.float32)


class Misshapen(toys.Race):
    def observe(self, agent):
        return np.zeros(1 + (self.moves == 1), np.float32)


class Stuck(toys.Nim):
    def play(self, agent, action):
        self.infos["second"] = {"action_mask": np.zeros(3)}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"env": KeepsTheDead}, "env 0: first has ended, and stays in `agents`"),
        ({"env": DropsTheLiving}, "env 0: first left `agents` without the last turn"),
        ({"env": GivesNaN}, "env 0, second: observation holds nan"),
        ({"env": Misshapen}, r"env 0, second: observation has shape \(2,\)"),
        ({"env": Stuck}, "env 0, second: the action mask allows nothing"),
        ({"env": partial(toys.Crowd, {}), "max_agents": 1}, "Raise --max-agents"),
    ],
)
def test_a_game_that_breaks_the_rules_is_named(options, named):
    with collecting(**options) as (collector, _), pytest.raises(EnvFault, match=named):
        collector.rollouts(0)
