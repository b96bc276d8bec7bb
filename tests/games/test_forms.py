"""Games of RLlib's form, and games that pay an agent which is not playing, give the steps that their rules imply."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import AECEnv
from pettingzoo.utils import parallel_to_aec

from actorlearner import evaluate, make_policy
from tests.games import toy_games as toys
from tests.games.test_rollouts import collecting, received, steps
from tests.parts import plan_for


class Pension(toys.Together):
    """The retiree ends with the first step, and is still paid 1 at each of the four, as the worker is."""

    possible_agents = ["retiree", "worker"]
    render_mode = None

    def __init__(self, truncates=False):
        self.truncates = truncates
        self.seen = np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.seen[0] = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, self.seen), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.seen += 1
        ended, going = (
            {agent: agent == "retiree" or self.seen[0] == 4 for agent in actions},
            dict.fromkeys(actions, False),
        )
        self.agents = [agent for agent in actions if not ended[agent]]
        flags = (going, ended) if self.truncates else (ended, going)
        pay = dict.fromkeys(self.possible_agents, 1.0)
        return dict.fromkeys(actions, self.seen), pay, *flags, {agent: {} for agent in actions}


@pytest.mark.parametrize("length", [2, 3, 16])
@pytest.mark.parametrize(
    ("env", "step"),
    [
        (Pension, (0, 4, "terminated", None)),
        (partial(Pension, True), (0, 4, "truncated", 1)),
        (lambda: parallel_to_aec(Pension()), (0, 4, "terminated", None)),
    ],
    ids=["terminated", "truncated", "in turn"],
)
def test_pay_after_an_agents_end_counts_for_its_last_move(env, step, length):
    with collecting(env=env, policy_map="separate", envs_per_actor=1, rollout_length=length) as (collector, _):
        batches = received(collector, 48 // length)
    # The first game's step may have left in a rollout before the pay came.
    first = 0 if length > 4 else 1
    assert steps(batches, "retiree")[first:10] == [step] * (10 - first)
    returns = np.concatenate([batch["retiree"].episodes.get("return", []) for batch in batches])
    assert set(returns[first:]) == {4}
    assert [reward for _, reward, _, _ in steps(batches, "worker")][:40] == [1] * 40


def test_a_score_counts_late_pay_too():
    assert evaluate(make_policy(env=Pension, algo="ppo"), episodes=2).returns == [4, 4]


class Relay(toys.Together):
    """Has one runner at a time and never ends. Each runs one step, and is paid 1 for it and 2 at the next step."""

    def reset(self, seed=None, options=None):
        self.agents = [0]
        return {0: np.zeros(1, np.float32)}, {}

    def step(self, actions):
        (runner,) = actions
        self.agents = [runner + 1]
        return {runner + 1: np.float32([runner + 1])}, {runner: 1, runner - 1: 2}, {runner: True}, {}, {}


def test_an_agent_that_waits_for_pay_gives_up_its_slot_when_that_is_needed():
    with collecting(env=Relay, max_agents=2, envs_per_actor=1, rollout_length=4) as (collector, _):
        found = sorted(steps(received(collector, 4)))
    assert found[:20] == [(runner, 3, "terminated", None) for runner in range(20)]


class Rally:
    """Has RLlib's form. Two agents move in turn, each move pays the other 1, and the time is up after four."""

    observation_spaces = dict.fromkeys(["ping", "pong"], toys.NUMBER)
    action_spaces = dict.fromkeys(["ping", "pong"], toys.TWO)

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return {"ping": np.zeros(1, np.float32)}, {}

    def step(self, actions):
        assert list(actions) == [("ping", "pong")[self.moves % 2]]
        self.moves += 1
        other, mover = ("ping", "pong")[self.moves % 2], next(iter(actions))
        over = {"__all__": self.moves == 4}
        return {other: np.float32([self.moves])}, {other: 1, mover: 10}, {"__all__": False}, over, {"__common__": {}}


class MultiAgentEnv(gym.Env):
    """Stands for RLlib's class, which needs Ray."""


class OldRally(Rally, MultiAgentEnv):
    observation_spaces = action_spaces = None
    _agent_ids = {"ping", "pong"}
    observation_space = gym.spaces.Dict(ping=toys.NUMBER, pong=toys.NUMBER)
    action_space = toys.TWO


@pytest.mark.parametrize("env", [Rally, OldRally])
def test_in_rllibs_form_those_move_that_get_an_observation(env):
    with collecting(env=env, policy_map="separate", envs_per_actor=1) as (collector, _):
        batches = received(collector)
    assert steps(batches, "ping")[:4] == [(0, 11, None, 2), (2, 11, "truncated", 4)] * 2
    assert steps(batches, "pong")[:4] == [(1, 11, None, 3), (3, 10, "truncated", 3)] * 2
    assert set(batches[0]["pong"].episodes["return"]) == {22}


def test_the_numbers_in_an_agents_infos_are_summed_over_its_episode():
    class Costly(toys.Shifts):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"cost": self.steps} for agent in actions}

    with collecting(env=Costly, envs_per_actor=1) as (collector, _):
        episodes = received(collector)[0]["main"].episodes
    assert episodes["info/cost"].tolist() == [2, 4] * 2
    assert episodes["info/cost/sum"].tolist() == [1 + 2, 1 + 2 + 3 + 4] * 2


def test_a_central_critic_needs_no_metadata():
    bare = type("Bare", (AECEnv,), {name: x for name, x in vars(toys.Turns).items() if name != "metadata"})
    assert not hasattr(bare, "metadata")
    assert plan_for(env=bare, central_critic=True).spaces.role.state.shape == (2,)


def test_an_id_of_pettingzoos_registry_trains(train):
    pytest.importorskip("pettingzoo", minversion="1.28")
    assert train(env="classic/tictactoe-v3", steps=200, test_episodes=0).episodes
