"""Clones an expert's recorded actions, and then fine-tunes the clone with PPO.

python examples/cloning.py
"""

import gymnasium as gym
import numpy as np
import torch

import actorlearner


def expert(obs):
    """Pushes the way that the pole turns, which keeps it up for a while."""
    return int(obs[3] > 0)


# A recording of your own takes the place of this: observations as the env gave them, and actions as it took them.
env, observations, actions = gym.make("CartPole-v1"), [], []
obs, _ = env.reset(seed=0)
for _ in range(4000):
    observations.append(obs)
    actions.append(expert(obs))
    obs, _, terminated, truncated, _ = env.step(actions[-1])
    if terminated or truncated:
        obs, _ = env.reset()
observations, actions = np.array(observations), np.array(actions)

policy = actorlearner.make_policy(env="CartPole-v1", algo="ppo")
print(f"untrained: {actorlearner.evaluate(policy).mean_return:.0f}")

optimiser, rng = torch.optim.Adam(policy.parameters(), lr=3e-3), np.random.default_rng(0)
for _ in range(200):
    rows = rng.integers(len(actions), size=256)
    optimiser.zero_grad()
    (-policy.log_prob(observations[rows], actions[rows]).mean()).backward()
    optimiser.step()
print(f"cloned: {actorlearner.evaluate(policy).mean_return:.0f}")

result = actorlearner.train(env="CartPole-v1", warm_start=policy, steps=60_000, lr=1e-3, actors=0, quiet=True)
print(f"fine-tuned: {actorlearner.evaluate(result).mean_return:.0f}")
