"""Stable-Baselines3's PPO. Its MLP policy keeps its default separate critic."""

import os
from typing import Any

import encoder
import numpy as np
import torch
import trial
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

STEPS = 10**9


def left(progress_remaining: float) -> float:
    """RL Zoo's schedules reach zero after 100,000 steps."""
    return max(0.0, 1 - (1 - progress_remaining) * STEPS / 1e5)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any) -> None:
        super().__init__(observation_space, encoder.FEATURES)
        self.layers = encoder.encoder(observation_space)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


OWN_ENCODER = {"features_extractor_class": Extractor, "net_arch": []}
ZOO = {
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": lambda remaining: 1e-3 * left(remaining),
    "clip_range": lambda remaining: 0.2 * left(remaining),
}
# Envs, rollout length, minibatch, threads, and the rest.
SETTINGS = {
    ("cartpole", "python"): (64, 32, 2048, 1, {"n_epochs": 1}),
    ("cartpole", "envpool"): (256, 16, 4096, 1, {"n_epochs": 1}),
    ("pendulum", "python"): (64, 64, 64, 1, {"policy_kwargs": {"activation_fn": torch.nn.ReLU}}),
    ("encoder", "python"): (64, 64, 64, 1, {"policy_kwargs": OWN_ENCODER}),
    ("pong", "envpool"): (16, 32, 256, min(16, os.cpu_count()), {"n_epochs": 1}),
    ("solve", "python"): (8, 32, 256, 1, ZOO),
}


class Pool(VecEnv):
    def __init__(self, name: str, size: int, threads: int) -> None:
        import envpool

        self.pool = envpool.make_gymnasium(name, num_envs=size, num_threads=threads)
        super().__init__(size, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> Any:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, _ = self.pool.recv()
        infos: list[dict] = [{}] * self.num_envs
        if len(ended := np.flatnonzero(terminated | truncated)):
            for slot in ended:
                infos[slot] = {"terminal_observation": obs[slot].copy(), "TimeLimit.truncated": not terminated[slot]}
            obs[ended] = self.pool.reset(ended.astype(np.int32))[0]
        return obs, rewards, terminated | truncated, infos

    def get_attr(self, *args: Any, **kwargs: Any) -> list:
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = get_attr

    def close(self) -> None:
        self.pool.close()


class Count(BaseCallback):
    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps:
            trial.trained(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


def main() -> None:
    size, length, minibatch, threads, rest = SETTINGS[trial.WORKLOAD, trial.ENVS]
    name, policy = ("Pong-v5", "CnnPolicy") if trial.WORKLOAD == "pong" else ("CartPole-v1", "MlpPolicy")
    torch.set_num_threads(threads)
    envs = Pool(name, size, threads) if trial.ENVS == "envpool" else DummyVecEnv([trial.make_env] * size)
    model = PPO(policy, envs, n_steps=length, batch_size=minibatch, seed=trial.SEED, device=trial.DEVICE, **rest)
    model.learn(STEPS, Count(), log_interval=None)


if __name__ == "__main__":
    main()
