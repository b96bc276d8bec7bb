"""Trains Stable-Baselines3's default PPO on a task of the learning suite."""

from collections.abc import Callable

import gymnasium as gym
import torch
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import PPO
from suite_tasks import Task, make, mean_return


def adapted(task: Task) -> gym.Env:
    """Flattens what its MLP cannot take: a Tuple, a board, or MiniGrid's Dict with its text."""
    env = make(task)
    if "MiniGrid" in str(task.env):
        env = ImgObsWrapper(env)
    plain = isinstance(env.observation_space, gym.spaces.Discrete) or len(env.observation_space.shape or ()) == 1
    return env if plain else gym.wrappers.FlattenObservation(env)


def train(task: Task, seed: int) -> Callable[[], float]:
    """Returns a function that scores the model: by the better of its likeliest and its sampled actions."""
    torch.set_num_threads(1)  # its small MLP is no faster on more
    model = PPO("MlpPolicy", adapted(task), seed=seed, device="cpu").learn(task.steps)

    def played(deterministic: bool) -> float:
        return mean_return(task, adapted(task), lambda obs, *_: model.predict(obs, deterministic=deterministic)[0][()])

    return lambda: max(played(True), played(False))
