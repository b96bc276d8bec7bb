"""PQN (Gallici et al. 2024): Q-learning with no replay and no target network, kept stable by layer normalisation.

actorlearner train --env CartPole-v1 --algo examples/pqn.py:PQN --stop-at-return 475
"""

import torch
from torch import nn

from actorlearner.algorithms import Algorithm, option
from actorlearner.returns import gae


def encoder(observation_space, width=128):
    sizes = observation_space.shape[0], width
    return nn.Sequential(*(part for n in sizes for part in (nn.Linear(n, width), nn.LayerNorm(width), nn.ReLU())))


class PQN(Algorithm):
    head = "epsilon_greedy"  # the network's outputs are action values
    defaults = {"lag": 0, "envs_per_actor": 32, "rollout_length": 32, "minibatch_size": 256, "steps": 500_000}
    defaults |= {"encoder": encoder, "lr": 1e-3, "max_grad_norm": 10.0}

    class Options(Algorithm.Options):
        epochs: int = option(4, "Passes over each batch.", least=1)
        lam: float = option(0.95, "Lambda of the Q(lambda) targets.", least=0, most=1)
        epsilon_fraction: float = option(0.1, "The share of --steps over which epsilon falls.", above=0, most=1)

    def __init__(self, policy, optimiser, config):
        super().__init__(policy, optimiser, config)
        policy.epsilon.fill_(1.0)

    def update(self, batch, progress):
        config, policy = self.config, self.policy
        obs = {key: array[:-1] for key, array in batch.obs.items()}
        with torch.no_grad():
            values, next_values = (policy.evaluate(each).outputs.amax(-1) for each in (obs, batch.next_obs))
            ends = {"terminated": batch.terminated, "truncated": batch.truncated | ~batch.valid}
            decay = {"gamma": batch.discounts(config.gamma), "lam": config.lam}
            targets, _ = gae(rewards=batch.reward, values=values, next_values=next_values, **ends, **decay)
        length, width = batch.reward.shape
        for _ in range(config.epochs):
            for index in torch.randperm(length * width, generator=self.generator).split(config.minibatch_size):
                steps = index // width, index % width
                q = policy.evaluate({key: array[steps] for key, array in obs.items()}).outputs
                chosen = q.gather(-1, batch.actions["discrete"][steps])[:, 0]
                metrics = self.gradient_step({"q": ((chosen - targets[steps]).square() * batch.valid[steps]).mean()})
        epsilon = max(0.01, 1 - progress / config.epsilon_fraction)
        policy.epsilon.fill_(epsilon)  # it reaches the actors with the weights
        return metrics | {"schedule/epsilon": epsilon}
