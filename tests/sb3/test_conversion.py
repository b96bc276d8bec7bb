"""A converted model acts as the original does, has its values, and can be trained further."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import actorlearner
from actorlearner import UsageError

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.torch_layers import FlattenExtractor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

VECTOR, TWO = spaces.Box(-30, 70, (3,)), spaces.Discrete(2)
BOX = spaces.Box(np.float32([0, -8]), np.float32([5, 2]))
MIXED = spaces.Dict([("z", VECTOR), ("a", spaces.Discrete(3)), ("m", spaces.MultiBinary(2))])
SCREEN = spaces.Box(0, 255, (36, 44, 3), np.uint8)
BRIEF = {"ppo": {"n_steps": 16, "batch_size": 16, "n_epochs": 1}, "a2c": {}}
BRIEF |= {algo: {"buffer_size": 100, "learning_starts": 28, "batch_size": 4} for algo in ("dqn", "sac")}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 5.0, False, False, {}


def trained(algo, observations=VECTOR, actions=TWO, normalised=None, **network):
    observations.seed(0)
    env = DummyVecEnv([partial(Noise, observations, actions)])
    env = env if normalised is None else VecNormalize(env, **normalised)
    policy = "MultiInputPolicy" if observations is MIXED else "CnnPolicy" if observations is SCREEN else "MlpPolicy"
    model = getattr(sb3, algo.upper())(policy, env, seed=0, device="cpu", policy_kwargs=network, **BRIEF[algo])
    model.learn(32)
    if hasattr(model.policy, "action_net"):  # which starts so small that a fault would not show
        model.policy.action_net.weight.data *= 50
    return model


def batch_of(space):
    batched = gym.vector.utils.batch_space(space, 50)
    batched.seed(1)
    return batched.sample()


@pytest.mark.parametrize(
    ("algo", "observations", "actions", "normalised", "network"),
    [
        ("ppo", VECTOR, BOX, {}, {"net_arch": {"pi": [4, 9], "vf": [7, 5]}}),
        ("ppo", MIXED, spaces.MultiDiscrete([2, 4]), {"norm_obs_keys": ["z"]}, {"activation_fn": nn.ELU}),
        ("ppo", SCREEN, spaces.Discrete(4), None, {}),
        ("a2c", spaces.Discrete(7), spaces.MultiBinary(3), None, {"net_arch": []}),
        ("dqn", VECTOR, spaces.Discrete(4), {}, {}),
        ("sac", MIXED, BOX, {"norm_obs_keys": ["z"]}, {"net_arch": {"pi": [8, 8], "qf": [12, 6]}}),
    ],
)
@torch.no_grad()
def test_a_converted_model_acts_and_values_alike(train, algo, observations, actions, normalised, network):
    with torch.enable_grad():
        model = trained(algo, observations, actions, normalised, **network)
    policy, obs, normaliser = actorlearner.sb3.convert(model), batch_of(observations), model.get_vec_normalize_env()
    seen = normaliser.normalize_obs(obs) if normaliser else obs
    wanted = model.predict(seen, deterministic=True)[0]
    assert policy.predict(obs)[0] == pytest.approx(wanted, abs=1e-4)
    tensors, unit = model.policy.obs_to_tensor(seen)[0], normaliser.unnormalize_reward(1.0) if normaliser else 1
    if algo == "sac":
        with pytest.raises(UsageError, match="has not learned the values"):
            policy.value(obs)
    elif algo == "dqn":
        assert policy.value(obs) == pytest.approx(model.q_net(tensors).amax(1).numpy() * unit, rel=1e-3, abs=1e-3)
    else:
        values, log_prob, _ = model.policy.evaluate_actions(tensors, torch.tensor(wanted))
        assert policy.value(obs) == pytest.approx(values.numpy().ravel() * unit, rel=1e-3, abs=1e-3)
        assert policy.log_prob(obs, wanted).numpy() == pytest.approx(log_prob.numpy(), abs=1e-3)
    with torch.enable_grad():
        env = partial(Noise, observations, actions)
        more = {"env": env, "env_backend": "sync", "envs_per_actor": 2, "rollout_length": 4, "steps": 16}
        replay = {"replay_start": 8, "updates_per_step": 0.5} if algo in ("dqn", "sac") else {}
        after = actorlearner.load_policy(train(**more | replay, warm_start=policy, lr=1e-5))
    assert after.record.options["algo"] == algo
    assert 0 < (after.network.output.weight - policy.network.output.weight).abs().max() < 1e-2


def test_the_critics_of_sac_come_along():
    from actorlearner.algorithms.sac import Critics

    model = trained("sac", MIXED, BOX, net_arch={"pi": [8, 8], "qf": [12, 6]})
    policy, actions = actorlearner.sb3.convert(model), torch.rand(50, 2)
    critics, obs = Critics(policy, False), model.policy.obs_to_tensor(batch_of(MIXED))[0]
    critics.load_state_dict(policy.record.parts["critics"])
    torch.testing.assert_close(critics(obs, actions), torch.cat(model.critic(obs, actions), 1).T, atol=1e-4, rtol=1e-4)


def test_a_loaded_model_needs_its_normaliser(tmp_path):
    model = trained("ppo", normalised={})
    model.save(tmp_path / "model.zip")
    loaded = sb3.PPO.load(tmp_path / "model.zip", device="cpu")
    with pytest.raises(UsageError, match="trained under a VecNormalize"):
        actorlearner.sb3.convert(loaded)
    policy = actorlearner.sb3.convert(loaded, model.get_vec_normalize_env())
    assert policy.value(np.ones(3)) == actorlearner.sb3.convert(model).value(np.ones(3))


@pytest.mark.parametrize(("algo", "actions"), [("dqn", TWO), ("sac", BOX)])
def test_a_loaded_off_policy_model_is_refused_on_a_sign_of_a_normaliser_or_else_warned_of(tmp_path, algo, actions):
    def loaded(observations, normalised):
        (model := trained(algo, observations, actions, normalised, net_arch=[4])).save(tmp_path / "model.zip")
        return type(model).load(tmp_path / "model.zip", device="cpu")

    with pytest.raises(UsageError, match="trained under a VecNormalize"):
        actorlearner.sb3.convert(loaded(spaces.Box(50, 60, (3,)), {}))
    with pytest.warns(UserWarning, match="does not show whether it was trained under a VecNormalize") as caught:
        actorlearner.sb3.convert(loaded(spaces.Box(-20, 20, (3,)), {}))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("algo", "layers"),
    [("ppo", {"pi": [24], "vf": [8, 8]}), ("a2c", {"pi": [6, 6], "vf": []}), ("sac", {"pi": [8], "qf": [8, 8]})],
)
def test_a_critic_of_another_depth_starts_afresh(train, algo, layers):
    model, obs = trained(algo, actions=BOX, net_arch=layers), batch_of(VECTOR)
    policy = actorlearner.sb3.convert(model)
    assert policy.predict(obs)[0] == pytest.approx(model.predict(obs, deterministic=True)[0], abs=1e-4)
    with pytest.raises(UsageError, match="has not learned the values"):
        policy.value(obs)
    more = {"env": partial(Noise, VECTOR, BOX), "envs_per_actor": 2, "rollout_length": 4, "steps": 16}
    more |= {"replay_start": 8, "updates_per_step": 0.5} if algo == "sac" else {}
    after = actorlearner.load_policy(train(**more, warm_start=policy, lr=1e-5, test_episodes=0))
    assert 0 < (after.network.output.weight - policy.network.output.weight).abs().max() < 1e-2


class Mine(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"features_extractor_class": Mine}, "Mine"),
        ({"activation_fn": nn.Mish}, "Mish"),
        ({"activation_fn": partial(nn.LeakyReLU, 0.3)}, "LeakyReLU"),
        ({"normalised": {"clip_obs": 5.0}}, "clip_obs=5"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(options, name):
    with pytest.raises(UsageError, match=name):
        actorlearner.sb3.convert(trained("a2c", **options))


def test_other_algorithms_and_other_behaviour_are_refused():
    with pytest.raises(UsageError, match="it is a TD3"):
        actorlearner.sb3.convert(sb3.TD3("MlpPolicy", Noise(VECTOR, BOX), buffer_size=1, device="cpu"))
    with pytest.raises(UsageError, match="use_sde"):
        actorlearner.sb3.convert(sb3.PPO("MlpPolicy", Noise(VECTOR, BOX), use_sde=True, device="cpu"))
    model = trained("a2c", actions=BOX)
    model.policy.action_net.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(UsageError, match="acts otherwise"):
        actorlearner.sb3.convert(model)


def test_a_grid_of_flags_stays_an_mlp():
    grid = spaces.Box(0, 1, (10, 10, 4), bool)
    model, obs = trained("ppo", grid), batch_of(grid)
    assert (actorlearner.sb3.convert(model).predict(obs)[0] == model.predict(obs, deterministic=True)[0]).all()


@pytest.mark.parametrize("bound", [0.05, 1e5])
def test_a_deviation_stays_what_it_was_whatever_the_bounds(bound):
    model, obs = trained("ppo", actions=spaces.Box(-bound, bound, (1,))), batch_of(VECTOR)
    actions = np.full((50, 1), 0.01, np.float32)
    wanted = model.policy.evaluate_actions(model.policy.obs_to_tensor(obs)[0], torch.tensor(actions))[1]
    torch.testing.assert_close(actorlearner.sb3.convert(model).log_prob(obs, actions), wanted, atol=1e-3, rtol=1e-3)


def test_a_stack_of_normalised_frames_and_a_partial_activation_are_refused_by_name():
    env = sb3.common.vec_env.VecFrameStack(VecNormalize(DummyVecEnv([partial(Noise, VECTOR, TWO)])), 2)
    with pytest.raises(UsageError, match="VecFrameStack"):
        actorlearner.sb3.convert(sb3.PPO("MlpPolicy", env, device="cpu"))
    with pytest.raises(UsageError, match=r"activation_fn is .*LeakyReLU"):
        actorlearner.sb3.convert(trained("ppo", activation_fn=partial(nn.LeakyReLU, 0.2)))
