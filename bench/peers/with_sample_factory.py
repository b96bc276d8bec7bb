"""Sample Factory's APPO with batched sampling."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import trial
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

SHARED = (
    "env=trial train_dir=. use_rnn=False recurrence=1 batched_sampling=True num_envs_per_worker=1 worker_num_splits=1 "
    "decorrelate_envs_on_one_worker=False with_wandb=False train_for_env_steps=1000000000 "
    "encoder_conv_architecture=convnet_atari"
)
# These come after the shared options, and so replace them.
RECURRENT = (
    f"use_rnn=True rnn_type={trial.WORKLOAD} rnn_size={trial.CORE_SIZE} num_workers=1 rollout=64 recurrence=64 "
    "batch_size=256 num_batches_per_epoch=4 num_epochs=4 nonlinearity=tanh normalize_input=False"
)
SERIAL = "serial_mode=True async_rl=False"
# The envs of each worker, and the options.
SETTINGS = {
    "cartpole": (128, "num_workers=2 rollout=16 batch_size=4096 nonlinearity=tanh normalize_input=False"),
    "gru": (16, RECURRENT),
    "lstm": (16, RECURRENT),
    "pong": (8, "num_workers=2 rollout=32 batch_size=512 nonlinearity=relu normalize_input=False obs_scale=255"),
    "solve": (
        32,
        f"{SERIAL} num_workers=1 rollout=32 batch_size=1024 num_epochs=4 learning_rate=1e-3 nonlinearity=tanh",
    ),
}


class Agents(gym.Env):
    """A vector env as one env of many agents, which spares Sample Factory converting each env's step by itself."""

    is_multiagent = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.num_agents = size = SETTINGS[trial.WORKLOAD][0]
        plain = trial.ENVS == "python"
        self.envs = gym.vector.SyncVectorEnv([trial.make_env] * size) if plain else CartPoleVectorEnv(size)
        self.observation_space, self.action_space = self.envs.single_observation_space, self.envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.envs.reset(seed=seed)[0], {}

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, _ = self.envs.step(np.asarray(actions))
        return observations, rewards.astype(np.float32), terminated, truncated, {}


def main() -> None:
    if trial.WORKLOAD == "solve" or trial.SETTING == "one thread":
        torch.set_num_threads(1)
    register_env("trial", Agents)
    options = f"{SHARED} {SETTINGS[trial.WORKLOAD][1]} seed={trial.SEED} device={trial.DEVICE.replace('cuda', 'gpu')}"
    if trial.RECURRENT and trial.SETTING != "async":  # the other settings name the threads of its serial mode
        options += f" {SERIAL}"
    words = [*(f"--{option}" for option in options.split()), "--encoder_mlp_layers", "64", "64"]
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(count)
    runner.init()
    runner.run()


def count(runner: Any, message: dict, policy: int) -> None:
    if steps := message[LEARNER_ENV_STEPS]:
        trial.trained(steps)


if __name__ == "__main__":
    main()
