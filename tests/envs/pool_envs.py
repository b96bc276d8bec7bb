"""Tiny envs with known answers, for the tests of the worker-process pool."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from tests import toys


class Clock(gym.Env):
    """Observes (episode, step) in one array and one info, both reused. Action 1 terminates; step 3 truncates."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)
    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}
    render_mode = "rgb_array"

    def __init__(self):
        self.now, self.info, self.level = np.array([-1, 0], np.float32), {}, 0

    def reset(self, *, seed=None, options=None):
        self.now[:] = self.now[0] + 1, 0
        self.info.clear()
        self.info.update({"step": 0, **(options or {}), **({} if seed is None else {"seed": seed})})
        return self.now, self.info

    def step(self, action):
        self.now[1] += 1
        self.info.clear()
        self.info["step"] = int(self.now[1])
        return self.now, 1.0, action == 1, self.now[1] == 3, self.info

    def render(self):
        return np.full((2, 2, 3), self.level, np.uint8)

    def level_plus(self, amount, times=1):
        return self.level + amount * times


class Clocks(gym.vector.VectorEnv):
    """Clock, natively vectorised. In SAME_STEP mode its final observations are dense, as ALE's are."""

    single_observation_space, single_action_space = Clock.observation_space, Clock.action_space

    def __init__(self, num_envs, mode=AutoresetMode.SAME_STEP, honours_mask=False):
        self.num_envs, self.metadata, self.honours_mask = num_envs, {"autoreset_mode": mode}, honours_mask
        self.now = np.tile(np.float32([-1, 0]), (num_envs, 1))
        self.ended, self.level, self.gravity = np.zeros(num_envs, bool), np.zeros(num_envs), 9.8

    def reset(self, *, seed=None, options=None):
        mask = (options or {}).get("reset_mask") if self.honours_mask else None
        self._restart(slice(None) if mask is None else mask)
        return self.now, {}

    def _restart(self, rows):
        self.now[rows, 0] += 1
        self.now[rows, 1] = 0
        self.ended[rows] = False

    def step(self, actions):
        real = ~self.ended
        self.now[:, 1] += 1
        self._restart(~real)
        terminated, truncated = real & (actions == 1), self.now[:, 1] == 3
        self.ended = terminated | truncated
        info = {"step": self.now[:, 1].astype(int)}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP and self.ended.any():
            info["final_obs"] = self.now.copy()
            self._restart(self.ended.copy())
        return self.now, real * 1.0, terminated, truncated, info

    def action_masks(self):
        return np.tile([True, False], (self.num_envs, 1))


class Nested(gym.Env):
    """Gives back its action, in dicts whose keys change order. Ends at the second step."""

    action_space = spaces.Dict(word=spaces.Text(5), pair=spaces.Tuple((spaces.Discrete(4, start=-2), spaces.Box(0, 1))))
    observation_space = spaces.Dict(
        echo=action_space,
        image=spaces.Box(0, 255, (2, 2), np.uint8),
        flags=spaces.Box(0, 1, (2,), bool),
        wide=spaces.Box(0, 2**62, (), np.int64),
    )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._observe({"word": "start", "pair": (0, [0.0])}), {}

    def step(self, action):
        self.time += 1
        return self._observe(action), 0, self.time == 2, False, {}

    def _observe(self, echo):
        items = [("echo", echo), ("image", np.full((2, 2), self.time)), ("flags", [True, False]), ("wide", 2**61 + 1)]
        return dict(items[::-1] if self.time % 2 else items)


class Troubled(Clock):
    """Its `trouble` strikes in `step`. Its `close` takes `close_seconds` and then leaves a file in `folder`."""

    def __init__(self, folder=None, close_seconds=0.0):
        super().__init__()
        self.folder, self.close_seconds, self.trouble = folder, close_seconds, None

    def step(self, action):
        if self.trouble == "raise":
            raise ZeroDivisionError("the reactor is empty")
        if self.trouble == "exit":
            os._exit(7)
        if isinstance(self.trouble, float):
            time.sleep(self.trouble)
        return super().step(action)

    def close(self):
        time.sleep(self.close_seconds)
        if self.folder:
            Path(self.folder, f"{os.getpid()}-{id(self)}").touch()


class Old:
    """Its first episode runs into a time limit, and its second ends by itself. The reward is its seed."""

    observation_space, action_space = toys.box(1), spaces.Discrete(2)
    episodes, seeded = 0, -1

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.t, self.episodes = 0, self.episodes + 1
        return np.float32([0])

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": self.episodes == 1} if self.t == 2 else {}
        return np.float32([self.t]), self.seeded, self.t == 2, info


class Numbered(toys.Toy):
    """Holds a file named after its number while it lives, and leaves a note if another copy held it already."""

    def __init__(self, folder, env_index):
        super().__init__()
        self.path, self.env_index = folder / f"held-{env_index}", env_index
        (folder / f"{'clash' if self.path.exists() else 'seen'}-{env_index}").touch()
        self.path.touch()

    def close(self):
        self.path.unlink(missing_ok=True)
