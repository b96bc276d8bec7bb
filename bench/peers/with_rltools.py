"""RLtools' PPO on its defaults, which are the Pendulum workload, with MKL. It steps Gymnasium's Python env."""

import os
import sys

os.environ["TMPDIR"] = sys.prefix  # where it keeps what it has compiled, for the next trial

import gymnasium as gym
import numpy as np
import trial
from rltools import PPO

STEPS_PER_UPDATE = 64 * 64


class Rescaled(gym.ActionWrapper):
    """Takes actions from -1 to 1, as RLtools needs, in less time than Gymnasium's RescaleAction."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action: np.ndarray) -> np.ndarray:
        return 2 * action


def main() -> None:
    ppo = PPO(lambda: Rescaled(trial.make_env()), enable_evaluation=False, TOTAL_STEP_LIMIT=10**9)
    state, steps = ppo.State(trial.SEED), 0
    while not state.step():
        steps += STEPS_PER_UPDATE
        trial.trained(steps)


if __name__ == "__main__":
    main()
