"""Prints the steps per second of Stable-Baselines3's PPO on EnvPool, at the best settings found for it."""

import argparse
import time
from typing import Any

import envpool
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

# The env, policy, envs, rollout length, minibatch and threads.
WORKLOADS = {
    "cartpole": ("CartPole-v1", "MlpPolicy", 256, 16, 4096, 1),
    "pong": ("Pong-v5", "CnnPolicy", 16, 32, 256, 2),
}


class Pool(VecEnv):
    def __init__(self, name: str, size: int, threads: int) -> None:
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


class Clock(BaseCallback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.marks = seconds, list[tuple[float, int]]()

    def _on_rollout_start(self) -> None:
        self.marks.append((time.perf_counter(), self.model.num_timesteps))

    def _on_step(self) -> bool:
        return self.marks[-1][0] - self.marks[0][0] < self.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("warm_up", type=float)
    parser.add_argument("seconds", type=float)
    parser.add_argument("device")
    arguments = parser.parse_args()
    name, policy, envs, length, minibatch, threads = WORKLOADS[arguments.workload]
    torch.set_num_threads(threads)
    model = PPO(
        policy, Pool(name, envs, threads), n_steps=length, batch_size=minibatch, n_epochs=1, device=arguments.device
    )
    model.learn(10**12, clock := Clock(arguments.warm_up + arguments.seconds), log_interval=None)
    first, *_, last = (mark for mark in clock.marks if mark[0] - clock.marks[0][0] >= arguments.warm_up)
    print((last[1] - first[1]) / (last[0] - first[0]))


if __name__ == "__main__":
    main()
