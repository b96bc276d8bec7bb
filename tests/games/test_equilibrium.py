"""Self-play on the defaults settles on the mix of moves that cannot be exploited."""

import numpy as np
import pytest
from gymnasium import spaces

from actorlearner import load_policy
from tests.games import toy_games as toys

# Rock, paper, scissors, in which rock beats scissors doubly. Good play takes paper half of the time.
PAY = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])


class HeavyRock(toys.Together):
    possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents, pay = [], PAY[actions["left"], actions["right"]]
        return {}, {"left": pay, "right": -pay}, dict.fromkeys(actions, True), {}, {}


@pytest.mark.slow
def test_self_play_finds_a_mixed_equilibrium(train):
    policy = load_policy(train(env=HeavyRock, self_play=True, steps=200_000, quiet=True))
    for agent in HeavyRock.possible_agents:
        best_reply = (PAY @ policy.action_probabilities(0, agent=agent)).max()
        assert best_reply < 0.1  # it wins 0.33 against even play, and 1 or more against any one move
