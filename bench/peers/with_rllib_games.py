"""RLlib's IMPALA with one policy for all agents. Run it only where there is no route out: see Peer.offline."""

import os
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
import trial
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.tune.registry import register_env
from torch import nn
from with_rllib import Counting

WIDTH, RUNNERS, BATCH = 64, 2, 1024


class Flat(PettingZooEnv):
    """Gives the board and then the mask as one vector, which is far cheaper for RLlib than a Dict."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        size = gym.spaces.flatdim(env.observation_space(env.possible_agents[0]))
        self.observation_spaces = dict.fromkeys(env.possible_agents, gym.spaces.Box(0, 1, (size,)))
        self.observation_space = gym.spaces.Dict(self.observation_spaces)

    def reset(self, **arguments: Any) -> Any:
        seen, _ = super().reset(**arguments)
        return self.flat(seen), {}

    def step(self, actions: dict) -> Any:
        seen, *rest = super().step(actions)
        return self.flat(seen), *rest

    def flat(self, seen: dict) -> dict:
        return {
            agent: np.concatenate([each["observation"].ravel(), each["action_mask"]], dtype=np.float32)
            for agent, each in seen.items()
        }


class Module(TorchRLModule, ValueFunctionAPI):
    def setup(self) -> None:
        actions = int(self.action_space.n)
        self.size = self.observation_space.shape[0] - actions * (trial.WORKLOAD == "connect-four")
        self.trunk = nn.Sequential(nn.Linear(self.size, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.actor, self.critic = nn.Linear(WIDTH, actions), nn.Linear(WIDTH, 1)

    def _forward(self, batch: dict, **kwargs: Any) -> dict:
        return {Columns.ACTION_DIST_INPUTS: self._forward_train(batch)[Columns.ACTION_DIST_INPUTS]}

    def _forward_train(self, batch: dict, **kwargs: Any) -> dict:
        features, mask = self.trunk(batch[Columns.OBS][..., : self.size]), batch[Columns.OBS][..., self.size :]
        logits = self.actor(features) + 1e4 * (mask - 1) if mask.numel() else self.actor(features)
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict, embeddings: Any = None) -> torch.Tensor:
        features = self.trunk(batch[Columns.OBS][..., : self.size]) if embeddings is None else embeddings
        return self.critic(features).squeeze(-1)


def make_env(_: Any) -> Any:
    module, _, name = os.environ["TRIAL_GAME"].partition(":")
    env = getattr(import_module(module), name)()
    return Flat(env) if trial.WORKLOAD == "connect-four" else ParallelPettingZooEnv(env)


def main() -> None:
    ray.init(num_cpus=max(os.cpu_count(), RUNNERS + 1), include_dashboard=False)
    register_env("trial", make_env)
    config = IMPALAConfig().environment("trial", disable_env_checking=True).debugging(seed=trial.SEED)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": RLModuleSpec(module_class=Module)}))
    config.env_runners(num_env_runners=RUNNERS, num_envs_per_env_runner=int(trial.ENVS), rollout_fragment_length=32)
    config.learners(num_learners=0, learner_class=Counting)
    config.training(train_batch_size_per_learner=BATCH, timeout_s_sampler_manager=0.05)
    algorithm = config.build_algo()
    while True:
        algorithm.train()


if __name__ == "__main__":
    main()
