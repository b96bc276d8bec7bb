"""Fills a replay buffer of a million transitions, and compares the memory that it took with their raw size.

The raw size counts one observation, the action, the reward and one flag. Exits 1 above 1.2x without priorities.
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import gymnasium as gym
import numpy as np
import psutil

from actorlearner.algorithms.feeds.buffer import Buffer
from actorlearner.data.rollout import RolloutSpec
from actorlearner.data.spaces import Spaces

SIZE, LENGTH, WIDTH = 1_000_000, 25, 8
ENVS = ("Pendulum-v1", "CartPole-v1", "HalfCheetah-v5")


def measured(name: str, prioritised: bool) -> tuple[int, float]:
    """The raw bytes of a transition, and the growth of resident memory for each. Episodes end at their time limit."""
    env = gym.make(name)
    spaces, limit = Spaces(env.observation_space, env.action_space), env.spec.max_episode_steps
    spec = RolloutSpec(LENGTH, WIDTH, spaces.leaves, spaces.actions, 0)
    middle = spec.allocate().map(np.zeros_like)
    middle.slots[:], middle.valid[:] = np.arange(WIDTH), True
    finals = {key: array[-1] for key, array in middle.obs.items()}
    index = np.array([[LENGTH - 1, column] for column in range(WIDTH)])
    end = replace(middle, truncated=middle.truncated.copy(), final_obs=finals, final_index=index)
    end.truncated[-1] = True

    def filled(size: int) -> Buffer:
        buffer, rng = Buffer(spec, size, prioritised), np.random.default_rng(0)
        for step in range(0, 11 * size // 10 // WIDTH, LENGTH):
            middle.first_step[:] = step
            buffer.add(middle if (step + LENGTH) % limit else end)
        buffer.observations(buffer.window(buffer.sample((1, 256), rng)[0], 3)[0][-1])
        return buffer

    filled(1000)  # so that NumPy's own code is in memory
    before = psutil.Process().memory_info().rss
    buffer = filled(SIZE)
    grown = psutil.Process().memory_info().rss - before
    counted = ("obs", "actions", "reward", "terminated")
    raw = sum(math.prod(each.shape) * each.dtype.itemsize for each in spec.arrays if each.field in counted)
    return raw, grown / buffer.transitions


def main() -> int:
    worst = 0.0
    # A process for each, since memory that one buffer has freed would hide the next one's.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in ENVS:
            (raw, plain), (_, prioritised) = (pool.submit(measured, name, each).result() for each in (False, True))
            print(f"{name}: {raw} raw bytes; {plain / raw:.2f}x, and {prioritised / raw:.2f}x with priorities")
            worst = max(worst, plain / raw)
    return int(worst > 1.2)


if __name__ == "__main__":
    sys.exit(main())
