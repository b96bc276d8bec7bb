"""Steps per second of 64 plain CartPoles in ProcessVectorEnv, Gymnasium's AsyncVectorEnv and SB3's SubprocVecEnv.

All are alive at once and take turns, so that a busy spell of the machine falls on each of them. Each has its own
default settings and gets the same random actions. Start-up is not timed. Exits 1 if the target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from measure import spread

from actorlearner.envs import ProcessVectorEnv

NUM_ENVS = 64
TARGET = 5.0
OURS, PEERS = "ProcessVectorEnv", ("AsyncVectorEnv", "SubprocVecEnv")


def cartpole() -> gym.Env:
    return gym.make("CartPole-v1")


def steps_per_second(env: Any, actions: np.ndarray, seconds: float) -> float:
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        env.step(actions[steps % len(actions)])
        steps += 1
    return steps * NUM_ENVS / elapsed


def main() -> int:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from actorlearner.sb3 import DistributedVecEnv

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else multiprocessing.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    divisors = [count for count in range(1, NUM_ENVS + 1) if NUM_ENVS % count == 0]
    parser.add_argument("--workers", type=int, choices=divisors, default=max(d for d in divisors if d <= min(cores, 8)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each turn")
    args = parser.parse_args()

    layout = (cartpole, args.workers, NUM_ENVS // args.workers)
    makers: dict[str, Callable[[], Any]] = {
        "AsyncVectorEnv": lambda: gym.vector.AsyncVectorEnv([cartpole] * NUM_ENVS),
        # Forked, as AsyncVectorEnv is. Otherwise each of the 64 processes imports torch at start-up.
        "SubprocVecEnv": lambda: SubprocVecEnv([cartpole] * NUM_ENVS, start_method="fork"),
        "ProcessVectorEnv": lambda: ProcessVectorEnv(*layout),
        "DistributedVecEnv": lambda: DistributedVecEnv(*layout),
    }
    actions = np.random.default_rng(0).integers(2, size=(1000, NUM_ENVS))
    rates: dict[str, list[float]] = {name: [] for name in makers}
    with ExitStack() as stack:
        envs = {}
        for name, make in makers.items():
            envs[name] = env = make()
            stack.callback(env.close)
            env.reset()
            steps_per_second(env, actions, args.seconds / 2)
        for _ in range(args.rounds):
            for name, env in envs.items():
                rates[name].append(steps_per_second(env, actions, args.seconds))

    print(f"{NUM_ENVS} CartPoles, {cores} cores, {args.workers} workers; median (range) of {args.rounds} rounds")
    for name, measured in rates.items():
        print(f"{name:18} {spread(measured, 0)} steps/s")
    met = True
    for peer in PEERS:
        ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[peer], strict=True)]
        met &= statistics.median(ratios) >= TARGET
        print(f"{OURS} / {peer}: {spread(ratios, 1)}, target {TARGET}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
