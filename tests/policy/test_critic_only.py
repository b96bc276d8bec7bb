"""Keys that only the critic sees change the values, and never the actions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError
from actorlearner.fast.native import binding
from actorlearner.tools.export import checking
from actorlearner.tools.export.standalone import Standalone
from tests.fast.cases import assert_near, env_with, random_observations, random_rollout, trainer_for, weights
from tests.parts import choose, tensors, update

VECTOR = spaces.Box(-9, 9, (3,))
# The secret sorts first, and the kernels need it last.
NESTED = {"a": spaces.Dict(b=spaces.Discrete(3), c=spaces.Box(-np.inf, np.inf, (2,))), "x": VECTOR}
SMALL = {"env": env_with(NESTED), "critic_only": ["a"], "hidden": [8], "envs_per_actor": 5, "rollout_length": 4}
NETWORKS = [
    {},
    {"hidden": []},
    {"core": "lstm", "core_size": 4},
    {"encoders": {"a/c": "mlp"}},
    {"env": env_with({"a": spaces.Box(0, 255, (3, 8, 8), np.uint8), "x": VECTOR}), "transforms": ["stack=2"]},
]


@pytest.mark.parametrize("options", NETWORKS)
def test_the_keys_move_the_values_and_not_the_actions(options):
    policy, rng = trainer_for(SMALL | options).policy, np.random.default_rng(0)
    assert policy.forward_pass.native_towers(policy, policy.network)
    rollout = random_rollout(policy, 6, 3, rng)
    before = policy.unroll(tensors(rollout))
    rollout.obs |= {key: array for key, array in random_observations(policy, (7, 3), rng).items() if key != "x"}
    after = policy.unroll(tensors(rollout))
    assert torch.equal(before.outputs, after.outputs)
    assert not torch.allclose(before.values, after.values)
    alone = policy({"x": tensors(rollout).obs["x"][0]}, tensors(rollout).state)
    assert torch.allclose(alone.outputs.T, before.outputs[0], atol=1e-5)
    assert alone.values.isnan().all()


@pytest.mark.parametrize("options", NETWORKS)
def test_predict_and_exports_do_without_the_keys(options):
    policy = trainer_for(SMALL | options, fast=False).policy
    assert policy.predict({"x": np.ones((4, 3))})[0].shape == (4,)
    module = Standalone(policy)
    assert [name for name in module.inputs if name != "state"] == ["observation.x"]

    @torch.no_grad()
    def run(inputs):
        results = module(*map(torch.tensor, inputs))
        return [each.numpy() for each in (results if module.state_size else [results])]

    assert checking.compare(module, run).endswith("are the same.")


@pytest.mark.parametrize("options", [{}, {"algo": "ppo"}, {"algo": "dqn", "replay_start": 1, "replay_size": 1000}])
def test_the_kernels_learn_and_act_as_torch_does(options, monkeypatch):
    native, plain = trainer_for(SMALL | options), trainer_for(SMALL | options, fast=False)
    assert "updates run in the native kernels" in native.path
    start, rng = weights(plain), np.random.default_rng(0)
    for rollout in [random_rollout(plain.policy, 4, 5, rng) for _ in range(3)]:
        update(native, rollout), update(plain, rollout)
    assert (weights(plain) != start).any()
    assert_near(weights(native) - start, weights(plain) - start, 1e-2)
    obs = random_observations(native.policy, (64,), rng)
    runs, run = [], binding.load().run
    monkeypatch.setattr(binding.load(), "run", lambda call: runs.append(type(call).__name__) or run(call))
    actions = choose(native.policy, obs, deterministic=True).actions["discrete"]
    assert runs[-1] == "Act"  # after the network's trial
    assert (actions[:, 0] == native.policy.predict({"x": obs["x"]})[0]).all()


def test_a_set_that_only_the_critic_sees_is_never_picked_from():
    options = SMALL | {"env": env_with({"a": spaces.Sequence(VECTOR), "x": VECTOR})}
    assert trainer_for(options | {"critic_only": ["x"]}).policy.picks
    assert not trainer_for(options).policy.picks
    with pytest.raises(UsageError, match="sets are: none"):
        trainer_for(options | {"picks": ["a"]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"critic_only": ["a/bb"]}, "names 'a/bb', but the observation has"),
        ({"critic_only": ["a", "x"]}, "leaves nothing to act on"),
        ({"policy": torch.nn.Identity}, "Give your module as --encoder"),
        ({"algo": "dqn", "duelling": False}, "only critic is its duelling state value"),
    ],
)
def test_what_cannot_keep_the_keys_apart_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(SMALL | options)
