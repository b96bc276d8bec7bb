"""What is written down of a tensor env, on both ways of acting: natively, and in the torch that a GPU runs."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import RunFailed, UsageError
from actorlearner.actor.inference.local import collector_for
from actorlearner.data.rollout import AXES
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.tensor.interfaces import on_host
from actorlearner.launch.policies import first_policy
from tests import toys
from tests.envs.test_spaces import ACTIONS, NESTED, OBSERVATIONS
from tests.parts import plan_for, rollouts_of, stir, tensors
from tests.tensor.envs import Clocks, ClocksForRslRl, in_tensors, spoiled

both_ways = pytest.mark.parametrize("fast", [True, False])


def rollouts(env, count=1, **options):
    return rollouts_of(plan_for(env=env, env_backend="tensor", **options), count=count)


@both_ways
@pytest.mark.parametrize("final", ["final_obs", "final_observation", None])
def test_steps_and_episodes_survive_an_env_that_reuses_its_buffers(fast, final):
    first, second = rollouts(partial(Clocks, final=final), 2, envs_per_actor=2, rollout_length=4, fast=fast)
    assert all(isinstance(each, torch.Tensor) for each in (first.obs["observation"], first.reward, first.final_index))
    assert first.obs["observation"][:, 1].tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]
    assert torch.equal(second.obs["observation"][0], first.obs["observation"][-1])
    assert first.reward.T.tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]
    assert first.terminated.nonzero().tolist() == [[1, 0], [3, 0]]
    assert first.truncated.nonzero().tolist() == first.final_index.tolist() == [[2, 1]]
    assert first.final_obs["observation"].tolist() == [[0, 3 if final else 2]]
    assert first.valid.all() and first.actions["discrete"].min() >= 0
    assert {name: values.tolist() for name, values in second.episodes.items()} == {
        "step": [1, 1, 3],
        "slot": [0, 1, 0],
        "return": [3, 6, 3],
        "length": [2, 3, 2],
        "info/depth": [2, 3, 2],
        "info/depth/sum": [3, 6, 3],
        "info/log/envs": [1, 1, 1],
        "info/log/half": [0.5, 0.5, 0.5],
    }


@pytest.mark.parametrize("version", [2, 3])
def test_an_rsl_rl_env_tells_its_time_outs_from_its_ends(version, messages):
    (rollout,) = rollouts(partial(ClocksForRslRl, version=version), envs_per_actor=2, rollout_length=5)
    assert rollout.terminated.nonzero().tolist() == [[1, 0], [3, 0]]
    assert rollout.truncated.nonzero().tolist() == [[2, 1]]
    assert {key: each.tolist() for key, each in rollout.final_obs.items()} == {"policy": [[0, 2]], "critic": [[4]]}
    assert rollout.episodes["info/Curriculum/level"].tolist() == [4, 4, 4]


CASES = {
    **{name: {"env": partial(toys.Sampled, space)} for name, space in OBSERVATIONS.items()},
    **{f"{name} actions": {"env": partial(toys.Sampled, None, space)} for name, space in ACTIONS.items()},
    **{f"mask in {where}": {"env": partial(toys.Masked, (5, 7), where)} for where in ("info", "observation")},
    "core and stack": {"env": partial(toys.Sampled, NESTED), "core": "lstm", "transforms": ["grey", "stack=3"]},
    "spread epsilons": {"env": toys.Sampled, "algo": "dqn", "exploration": "spread"},
}


@pytest.mark.parametrize(
    ("case", "fast"), [*((case, False) for case in CASES), ("core and stack", True), ("mask in info", True)]
)
def test_a_rollout_equals_that_of_the_same_env_in_numpy(case, fast):
    plain = plan_for(**CASES[case], fast=fast, held_noise_steps=0, stagger=False)
    tensor = plan_for(**CASES[case] | {"env": in_tensors(CASES[case]["env"])}, fast=fast, env_backend="tensor")
    policy = stir(first_policy(plain))
    policy.epsilon_range.copy_(torch.tensor([0.9, 0.01]))
    for expected, found in zip(*(rollouts_of(plan, policy, 2) for plan in (plain, tensor)), strict=True):
        assert len(expected.final_index)
        for name in AXES:
            torch.testing.assert_close(getattr(found, name), getattr(tensors(expected), name), msg=name)
        np.testing.assert_equal(found.episodes, expected.episodes)


def test_masks_may_come_from_a_method():
    (rollout,) = rollouts(in_tensors(partial(toys.Masked, (50,), "method")))  # the env rejects an illegal action
    assert rollout.obs["action_mask"].sum(2).max() <= 3


@both_ways
def test_without_a_final_observation_a_time_limit_has_the_value_of_the_step_before(fast):
    plan = plan_for(env=partial(Clocks, final=None), env_backend="tensor", core="gru", fast=fast)
    policy = stir(first_policy(plan))
    rollout = rollouts_of(plan, policy, 2)[1]
    outputs, cut = policy.unroll(rollout), rollout.truncated
    torch.testing.assert_close(outputs.log_prob, rollout.log_prob)
    torch.testing.assert_close(policy.next_values(rollout, outputs)[cut], outputs.values[cut])


@pytest.mark.parametrize("env", [Clocks, partial(Clocks, final=None), ClocksForRslRl])
def test_evaluations_see_the_steps_that_training_does(env):
    plan = plan_for(env=env, env_backend="tensor")
    policy, config = first_policy(plan), replace(plan.config, env=on_host(plan.config.env))
    (found,), (expected,) = rollouts_of(replace(plan, config=config), policy), rollouts_of(plan, policy)
    for name in AXES:
        torch.testing.assert_close(getattr(tensors(found), name), getattr(expected, name), msg=name)


def test_a_rollout_may_be_cut_short():
    plan = plan_for(env=Clocks, env_backend="tensor", fast=False)
    with closing(collector_for(first_policy(plan), plan.config, ActorIdentity())) as collector:
        short, whole = collector.collect(0, lambda steps: steps == 3), collector.collect(0)
    assert (len(short.log_prob), len(whole.log_prob), short.final_index.tolist()) == (3, 8, [[2, 1]])
    assert torch.equal(short.obs["observation"][-1], whole.obs["observation"][0])


@pytest.mark.parametrize(
    ("where", "step", "left_out", "name"),
    [
        (lambda result: result[0], 1, [0, 1], "observation"),
        (lambda result: result[0], 3, [3], "observation"),  # the first of a new episode
        (lambda result: result[1], 2, [1], "reward"),
        (lambda result: result[4]["final_obs"], 3, [2], "the final observation"),
        (lambda result: result[4]["final_obs"], 2, [], ""),  # no episode was cut, so the row means nothing
    ],
)
def test_a_step_with_a_nan_is_left_out(where, step, left_out, name):
    def spoil(result, now):
        if now == step:
            where(result)[1] = torch.nan

    (rollout,) = rollouts(spoiled(spoil), core="gru", fast=False)
    assert (~rollout.valid).nonzero().tolist() == [[t, 1] for t in left_out]
    assert rollout.faults == [f"actor 0, env 1: {name} is not finite."] * bool(name)
    numbers = rollout.obs["observation"], rollout.reward, rollout.log_prob, rollout.final_obs["observation"]
    assert all(each.isfinite().all() for each in numbers)


def put(index, change):
    return lambda result, _: result.__setitem__(index, change(result[index]))


WHOLE_NUMBERS = {"single_observation_space": spaces.MultiDiscrete([9, 3])}
NEXT_STEP = {"metadata": {"autoreset_mode": "NextStep"}}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (spoiled(put(0, lambda obs: obs[:, :1])), r"observation has shape \(4, 1\), but should have \(4, 2\)"),
        (spoiled(put(0, lambda obs: obs.numpy())), "observation is a ndarray.*drop --env-backend tensor"),
        (spoiled(put(1, lambda reward: reward.sum())), r"the reward has shape \(\)"),
        (spoiled(put(1, lambda reward: reward / 0)), "reward is not finite.*100 steps in a row"),
        (spoiled(put(0, lambda obs: obs + 0.5), **WHOLE_NUMBERS), "env 0: observation holds torch.float32 values"),
        (spoiled(lambda *_: None, **WHOLE_NUMBERS), "env 2: observation lies outside its space"),
        (spoiled(put(4, lambda info: {"final_obs": info["final_obs"][:1]})), "the final observation has shape"),
        (spoiled(put(4, lambda info: info | {"_final_obs": torch.zeros(4, dtype=bool)})), "env 1: .* nothing for it"),
        (spoiled(put(4, lambda info: {"action_mask": torch.ones(4, 2)})), "reset's has none"),
        (spoiled(lambda result, _: result.pop()), "not 4 values"),
        (in_tensors(partial(toys.Masked, (5,), empty_at=2)), "env 0: the action mask allows nothing"),
        (spoiled(None, **NEXT_STEP), "declares NextStep"),
        (spoiled(None, single_action_space=None), "RslRlVecEnvWrapper"),
        (lambda num_envs, device: Clocks(3, device), "--envs-per-actor 3"),
        ("CartPole-v1", "needs a factory that takes `num_envs` and `device`"),
    ],
)
def test_a_faulty_env_is_named(env, message, monkeypatch):
    monkeypatch.setattr(toys.Masked, "reward", toys.Toy.reward)
    with pytest.raises((RunFailed, UsageError), match=message):
        rollouts(env, rollout_length=100)
