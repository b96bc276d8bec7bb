"""Scoring makes room for more entities than training had."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from actorlearner import evaluate, make_policy
from tests.games import toy_games
from tests.parts import stir
from tests.policy.test_sequences import Crowd
from tests.toys import box


class Queues(toy_games.Race):
    """Shows one more entity at each move."""

    def observation_space(self, agent):
        return spaces.Sequence(box(1))

    def observe(self, agent):
        return tuple(np.ones((self.moves, 1), np.float32))


@pytest.mark.parametrize("backend", ["sync", pytest.param("process", marks=pytest.mark.slow)])
def test_a_score_is_the_same_whatever_room_training_had(backend):
    small, large = (make_policy(env=Crowd, algo="ppo", max_entities=most) for most in (4, 30))
    large.load_state_dict(stir(small, 1).state_dict())
    scored = partial(evaluate, env=partial(Crowd, most=30), episodes=8, envs=2, env_backend=backend)
    assert scored(small).returns == scored(large).returns
    assert small.spaces.max_entities == 4


def test_a_game_is_scored_on_more_entities_too():
    policy = make_policy(env=Queues, algo="ppo", max_entities=1)
    assert evaluate(policy, Queues, episodes=2, against="random").returns == [1, -1]
