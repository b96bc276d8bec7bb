"""Curiosity by random network distillation (Burda et al. 2018), on a task in which PPO needs a bonus to see a reward.

actorlearner train --env examples/curiosity.py:Tunnel --algo examples/curiosity.py:RND --steps 150k
actorlearner train --env examples/curiosity.py:Tunnel --algo ppo --novelty 0 --steps 150k
"""

import gymnasium as gym
import torch

from actorlearner.algorithms import PPO, option


class Tunnel(gym.Env):
    """The only reward lies 40 cells away, and an episode has 60 steps. Random moves get there once in ten million."""

    observation_space = gym.spaces.Discrete(41)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = 0, 0
        return self.cell, {}

    def step(self, action):
        onward = action == self.cell % 2  # no one action leads all the way
        self.cell = max(0, self.cell + (1 if onward else -1))
        self.steps += 1
        arrived = self.cell == 40
        return self.cell, float(arrived), arrived or self.steps == 60, False, {}


class RND(PPO):
    """A predictor learns to copy a fixed random network. Its error is large where the policy has seldom been."""

    defaults = {"novelty": 0}  # this bonus takes the place of the built-in one
    defaults |= {"envs_per_actor": 16, "rollout_length": 64, "epochs": 4, "minibatch_size": 256}
    defaults |= {"lr": 1e-3, "activation": "tanh"}

    class Options(PPO.Options):
        curiosity: float = option(0.1, "Weight of the bonus for new observations.", least=0)

    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        self.target = policy.new_encoder().requires_grad_(False)
        self.predictor = policy.new_encoder()

    def surprise(self, batch):
        obs = batch.next_obs
        return (self.predictor(obs) - self.target(obs)).square().mean(-1) * batch.valid

    def rewards(self, batch):
        return batch.reward + self.config.curiosity * torch.sqrt(self.surprise(batch))

    def extra_losses(self, batch, outputs):
        return {"distillation": self.surprise(batch).mean()}
