"""What every peer's script shares: its arguments, the plain envs, and how it reports to the benchmark."""

import json
import os
import time
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

# In the environment, because peers start processes of their own that need them too.
WORKLOAD, ENVS, DEVICE = (os.environ[f"TRIAL_{name}"] for name in ("WORKLOAD", "ENVS", "DEVICE"))
SEED, _FOLDER = int(os.environ["TRIAL_SEED"]), os.environ["TRIAL_FOLDER"]
SETTING = os.environ.get("TRIAL_SETTING", "")  # one of several that the benchmark tries, since the machine decides
_BEGAN = time.time()
SAC_SIZES = {"small": (64, 100), "usual": (256, 256)}  # of both hidden layers, and of a minibatch
RECURRENT = WORKLOAD in ("gru", "lstm")
CORE_SIZE = 128


def trained(steps: int) -> None:
    """Call after each update, with the real env steps learned from so far."""
    with open(f"{_FOLDER}/metrics.jsonl", "a") as file:
        print(json.dumps({"seconds": time.time() - _BEGAN, "env_steps": int(steps)}), file=file)


def solved() -> None:
    os.makedirs(f"{_FOLDER}/solved", exist_ok=True)


class _Scored(gym.Wrapper):
    """Notes when the last 100 episodes of all this process's envs first have a mean return of 475."""

    returns: deque[float] = deque(maxlen=100)
    score = 0.0

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self.score += reward
        if terminated or truncated:
            self.returns.append(self.score)
            self.score = 0.0
            if len(self.returns) == 100 and sum(self.returns) >= 475 * 100:
                solved()
        return result


class _Pong(gym.Env):
    """The usual preprocessing straight on the emulator, which is faster than any peer's stack of wrappers."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def __init__(self) -> None:
        import ale_py.roms
        import cv2

        cv2.setNumThreads(0)
        self.shrink = lambda screen: cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(ale_py.roms.get_rom_path("pong"))
        self.actions = self.ale.getMinimalActionSet()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.ale.reset_game()
        self.frames = np.zeros((4, 84, 84), np.uint8)
        return self.step(1)[0], {}

    def step(self, action: Any) -> Any:
        action = self.actions[int(action)]
        reward = sum(self.ale.act(action) for _ in range(3))
        before = self.ale.getScreenGrayscale()
        reward += self.ale.act(action)
        frame = self.shrink(np.maximum(before, self.ale.getScreenGrayscale()))
        self.frames = np.concatenate([self.frames[1:], frame[None]])
        return self.frames, float(reward), self.ale.game_over(), False, {}


def make_env() -> gym.Env:
    if WORKLOAD == "pong":
        return _Pong()
    env = gym.make("Pendulum-v1" if WORKLOAD in ("pendulum", "encoder") else "CartPole-v1", disable_env_checker=True)
    return _Scored(env) if WORKLOAD == "solve" else env
