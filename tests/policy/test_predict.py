"""`predict` gives no plausible action for input that the policy cannot act on."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from actorlearner import UsageError, make_policy
from tests import toys
from tests.parts import stir
from tests.policy.test_kinds import policy_for
from tests.toys import box

SEEN = spaces.Dict(level=box(2, low=0, high=9), beams=box(2, low=0, high=np.inf), jobs=spaces.Sequence(box(1)))
FINE = {"level": [1, 2], "beams": [1, np.inf], "jobs": ([1.0], [2.0])}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"level": [1, np.nan]}, r'observation\["level"\] holds NaN'),
        ({"level": [1, np.inf]}, r'observation\["level"\] holds inf'),
        ({"beams": [-np.inf, 1]}, r'observation\["beams"\] holds -inf'),
        ({"jobs": ([1.0], [np.nan])}, r'observation\["jobs"\] holds NaN'),
    ],
)
def test_a_reading_that_is_no_number_is_named(change, said):
    policy = policy_for(SEEN)
    assert policy.predict(FINE)[0] in (0, 1)
    for query in (policy.predict, policy.action_probabilities, partial(policy.log_prob, actions=0)):
        with pytest.raises(UsageError, match=said):
            query(FINE | change)


def test_a_nan_is_found_in_a_batch_a_mask_and_a_state():
    policy = policy_for(box(1), core="gru", core_size=2)
    with pytest.raises(UsageError, match="predict: observation holds NaN in row 1"):
        policy.predict([[0], [np.nan]])
    with pytest.raises(UsageError, match="the action mask holds NaN"):
        policy.predict([0], action_masks=[np.nan, 0])
    with pytest.raises(UsageError, match="the state holds NaN"):
        policy.predict([0], (np.full((1, 2), np.nan),))


@pytest.mark.parametrize(("where", "place"), [("info", r'info\["action_mask"\]'), ("method", r"env.action_masks\(\)")])
def test_a_policy_that_needs_a_mask_says_where_the_env_keeps_it(where, place):
    policy = make_policy(env=partial(toys.Masked, (3,), where), algo="ppo")
    assert policy.predict([0.0], action_masks=[0, 0, 1])[0] == 2
    for query in (policy.predict, policy.action_probabilities):
        with pytest.raises(UsageError, match=f"pass action_masks={place}"):
            query([0.0])


@pytest.mark.parametrize("memory", [{"core": "gru", "core_size": 2}, {"transforms": ("stack=2",)}])
def test_a_policy_with_memory_refuses_to_play_on_while_its_state_is_dropped(memory):
    policy = policy_for(box(1), **memory)
    states = [None] * 20  # of as many envs, each of which starts without one
    for _ in range(3):
        states = [policy.predict([0.0], state)[1] for state in states]
    for _ in range(20):
        policy.predict([0.0], episode_start=True)
    for _ in range(10):
        policy.predict([0.0])
    with pytest.raises(UsageError, match="predict is not given its `state`"):
        policy.predict([0.0])
    assert not pickle.loads(pickle.dumps(policy.omissions))._unreturned
    assert policy.predict([0.0], states[0])[0] in (0, 1)


def test_a_policy_that_tells_no_agents_apart_ignores_the_agent():
    policy = stir(policy_for(box(1)))
    assert (policy.action_probabilities([1.0], agent="anyone") == policy.action_probabilities([1.0])).all()


@pytest.mark.parametrize("normalise", [True, False])
def test_more_entities_than_training_had_room_for_are_all_seen(normalise):
    space = spaces.Sequence(box(1))
    small, large = (policy_for(space, max_entities=most, normalise_observations=normalise) for most in (4, 9))
    large.load_state_dict(stir(small).state_dict())
    batch = [np.linspace(-1, 2, count)[:, None] for count in (2, 9, 5)]
    assert small.action_probabilities(batch) == pytest.approx(large.action_probabilities(batch), abs=1e-6)
    assert small.action_probabilities(batch[1]) == pytest.approx(large.action_probabilities(batch[1]), abs=1e-6)
