"""With unchanged weights the learner's log-probabilities are the actor's, across episode ends too."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner.algorithms.group import Group
from actorlearner.launch.policies import first_policy
from tests import toys
from tests.envs.test_episodes import vector
from tests.envs.test_spaces import ACTIONS, NESTED
from tests.parts import plan_for, rollouts_of, stir, tensors
from tests.toys import box, image

FLAT, SCREEN = partial(toys.Sampled, box(3)), partial(toys.Sampled, image(3, 40, 40))
SHAPES = {
    "mlp": {"env": FLAT},
    "relu, separate": {"env": FLAT, "activation": "relu", "separate_critic": True},
    "gelu, plain start": {"env": FLAT, "activation": "gelu", "orthogonal_init": False},
    "one-hot": {"env": partial(toys.Sampled, spaces.Tuple([spaces.MultiDiscrete([3, 4]), box(2)]))},
    "lstm": {"env": FLAT, "core": "lstm", "core_layers": 2},
    "gru, separate": {"env": FLAT, "core": "gru", "core_layers": 2, "separate_critic": True},
    "lstm, fillers": {"env": vector("NextStep", FLAT), "core": "lstm"},
    "lstm, double-buffered": {"env": FLAT, "core": "lstm", "double_buffer": True},
    "stacked": {"env": FLAT, "transforms": ["stack=3"]},
    "nature": {"env": SCREEN},
    "resnet": {"env": SCREEN, "encoder": "resnet", "orthogonal_init": False},
    "grid": {"env": partial(toys.Sampled, image(7, 7, 3))},
    "nested": {"env": partial(toys.Sampled, NESTED), "core": "gru", "encoders": {"view": "grid"}},
    "masked": {"env": partial(toys.Masked, (2, 7, 4))},
    **{name: {"env": partial(toys.Sampled, box(3), space)} for name, space in ACTIONS.items()},
}


def prepared(options, size=0.03):
    plan = plan_for(**options)
    policy = first_policy(plan)
    policy.observe(rollouts_of(plan, policy)[0], Group().all_reduce_sum)
    return plan, stir(policy, size)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", SHAPES)
def test_log_probabilities_agree(name, fast):
    plan, policy = prepared(SHAPES[name] | {"fast": fast})
    for batch in map(tensors, rollouts_of(plan, policy, 3)):
        assert batch.resets.any()
        assert batch.log_prob.std() > 1e-3
        torch.testing.assert_close(policy.unroll(batch).log_prob, batch.log_prob, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "nature", "lstm"])
def test_log_probabilities_agree_in_bf16(name):
    plan, policy = prepared(SHAPES[name])
    policy.precision = torch.bfloat16
    batch = tensors(rollouts_of(plan, policy)[0])
    torch.testing.assert_close(policy.unroll(batch).log_prob, batch.log_prob, atol=0.02, rtol=0)


def test_only_the_ended_envs_state_is_cleared_and_its_value_is_bootstrapped():
    plan, policy = prepared({"env": toys.Dense, "core": "lstm", "envs_per_actor": 2, "rollout_length": 3})
    first, second = map(tensors, rollouts_of(plan, policy, 2))
    unrolled = policy.unroll(first)
    assert not second.state[0].any()
    assert second.state[1].any()
    torch.testing.assert_close(unrolled.state, second.state)
    whole = torch.tensor([[0.0, step] for step in range(4)])
    values = policy({"observation": whole}, torch.zeros(1, policy.state_size)).values
    torch.testing.assert_close(policy.next_values(first, unrolled)[:, 0], values[1:])


def test_predict_clears_the_state_where_an_episode_starts():
    _, policy = prepared({"env": FLAT, "core": "gru", "transforms": ["stack=2"]})
    before, now = np.random.default_rng(0).normal(size=(2, 2, 3))
    _, fresh = policy.predict(now)
    _, after = policy.predict(now, policy.predict(before)[1], episode_start=[True, False])
    for part, cleared in zip(after, fresh, strict=True):
        assert np.allclose(part[0], cleared[0])
        assert not np.allclose(part[1], cleared[1])


@pytest.mark.parametrize(
    ("algo", "core", "solves"), [("ppo", "lstm", True), ("impala", "gru", True), ("impala", "none", False)]
)
def test_a_cue_is_remembered_across_rollouts(train, algo, core, solves):
    options = {"rollout_length": 8, "envs_per_actor": 32, "core_size": 32, "lag": 0, "lr": 3e-3}
    result = train(env=toys.Cue, algo=algo, core=core, steps=100_000, stop_at_return=0.95, **options)
    assert (result.mean_return_100 > 0.9) if solves else (result.mean_return_100 < 0.7)
