"""A core that sees its last action and reward sees the same in actors, the learner, `predict` and exports."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import actorlearner
from actorlearner import UsageError
from actorlearner.actor.inference.local import collector_for
from actorlearner.envs.identity import ActorIdentity
from actorlearner.launch.resolve import resolve

SEES = {"core": "gru", "core_size": 16, "core_sees": ["action", "reward"]}


class Bandit(gym.Env):
    """One of two arms pays for a whole episode, and only the rewards tell which."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.arm = 0, self.np_random.integers(2)
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), float(action == self.arm), False, self.t == 5, {}


class Mixed(Bandit):
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,), np.float32)])

    def step(self, action):
        return super().step(action[0])


def test_the_rollout_holds_the_step_before_and_zeros_at_a_start():
    config = resolve({"env": Mixed, "envs_per_actor": 3, "rollout_length": 12, "stagger": False, **SEES}, "train")[0]
    rollout = collector_for(actorlearner.make_policy(env=Mixed, **SEES), config, ActorIdentity()).collect(0)
    taken = {
        "@last_choice": rollout.actions["discrete"] + 1,
        "@last_action": rollout.actions["continuous"].clip(-1, 1),
        "@last_reward": rollout.reward[..., None],
    }
    assert len(rollout.final_index) == 6
    for key, values in taken.items():
        assert not rollout.obs[key][0].any()
        np.testing.assert_array_equal(rollout.obs[key][1:], values * ~rollout.truncated[..., None])
        np.testing.assert_array_equal(rollout.next_obs[key], values)


@pytest.mark.parametrize("options", [{"steps": 30_000}, {"steps": 30_000, "actors": 1, "inference": "central"}])
def test_a_bandit_is_learned_from_the_rewards_alone(train, options):
    policy = actorlearner.load_policy(train(env=Bandit, algo="ppo", gamma=0.9, **SEES, **options))
    env = Bandit()
    for seed in range(6):
        obs, state, reward, rewards = env.reset(seed=seed)[0], None, None, []
        for _ in range(5):
            action, state = policy.predict(obs, state, deterministic=True, reward=reward)
            obs, reward, *_ = env.step(action)
            rewards.append(reward)
        assert rewards[1:] == [1] * 4
    with pytest.raises(UsageError, match="sees its last reward"):
        policy.predict(obs, state)


def test_log_prob_and_an_export_see_what_predict_does(tmp_path):
    policy = actorlearner.make_policy(env=Bandit, orthogonal_init=False, **SEES)
    obs, rewards, state, actions, chances = np.ones((4, 1)), [9.0, 1.0, -2.0, 3.0], None, [], []
    for t in range(4):
        probabilities = policy.action_probabilities(obs[t], state, reward=rewards[t])
        action, state = policy.predict(obs[t], state, deterministic=False, reward=rewards[t])
        actions.append(action)
        chances.append(probabilities[action])
    log_prob = policy.log_prob(obs, actions, [True, False, False, False], reward=rewards)
    torch.testing.assert_close(log_prob.exp(), torch.tensor(chances))
    exported = torch.export.load(actorlearner.export(policy, tmp_path / "policy.pt2"))
    assert len(exported.graph_signature.user_inputs) == 3
