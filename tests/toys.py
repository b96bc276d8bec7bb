"""Small envs whose right answers are known."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def box(*shape, low=-np.inf, high=np.inf, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Toy(gym.Env):
    """One constant state and a reward of 1, for `length` steps."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, length=5, truncates=False):
        self.length, self.truncates, self.episode, self.t = length, truncates, -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        reward = self.reward(action)
        self.t += 1
        over = self.t >= self.length
        return self.observe(), reward, over and not self.truncates, over and self.truncates, self.info()

    def observe(self):
        return np.ones(1, np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class Steered(Toy):
    """Takes a continuous action."""

    action_space = box(1, low=-1, high=1)


class Counting(Toy):
    """Shows (episode, step)."""

    observation_space = box(2)

    def observe(self):
        return np.array([self.episode, self.t], np.float32)

    def info(self):
        return {"depth": self.t, "nested": {"half": 0.5}, "name": "text"}


class InPlace(Counting):
    """Reuses one dict and one array."""

    observation_space = spaces.Dict(clock=box(2))

    def __init__(self, **settings):
        super().__init__(**settings)
        self.held = {"clock": np.zeros(2, np.float32)}

    def observe(self):
        self.held["clock"][:] = self.episode, self.t
        return self.held


class Sampled(Toy):
    """Any spaces. Observations are random, and so is the length of an episode and the way that it ends."""

    def __init__(self, observations=None, actions=None, score=lambda action: 0.0, length=None):
        super().__init__()
        self.observation_space = self.observation_space if observations is None else observations
        self.action_space = self.action_space if actions is None else actions
        self.score, self.fixed_length = score, length

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        result = super().reset(seed=seed)
        self.length = self.fixed_length or int(self.np_random.integers(1, 7))
        self.truncates = not self.fixed_length and bool(self.np_random.integers(2))
        return result

    def observe(self):
        return self.observation_space.sample()

    def reward(self, action):
        return float(self.score(action))


class Cue(Toy):
    """The cue of step 0 must be repeated at step 5."""

    observation_space = box(2)

    def __init__(self):
        super().__init__(length=6)

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return np.array([(2 * self.cue - 1) * (self.t == 0), self.t == 5], np.float32)

    def reward(self, action):
        return float(self.t == 5 and action == self.cue)


class Masked(Toy):
    """One to three values of each choice are legal, and the env rejects the others."""

    def __init__(self, sizes=(2000,), where="info", empty_at=None):
        super().__init__(truncates=True)
        self.sizes, self.where, self.empty_at = sizes, where, empty_at
        self.action_space = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(sizes[0])
        if where == "observation":
            self.observation_space = spaces.Dict(state=box(1), action_mask=spaces.MultiBinary(sum(sizes)))
        if where == "method":
            self.action_masks = lambda: np.concatenate(self.masks)

    def observe(self):
        self.masks = [np.zeros(size, np.int8) for size in self.sizes]
        for mask in self.masks:
            mask[self.np_random.integers(len(mask), size=3)] = self.t != self.empty_at
        state = super().observe()
        return {"state": state, "action_mask": np.concatenate(self.masks)} if self.where == "observation" else state

    def reward(self, action):
        assert all(mask[choice] for mask, choice in zip(self.masks, np.atleast_1d(action), strict=True)), "illegal"
        return float(np.sum(action) % 2)

    def info(self):
        return {"action_mask": np.concatenate(self.masks)} if self.where == "info" else {}


class Lives(Toy):
    """Three lives, lost at `losses`; 10 points a step; capped at 8 steps."""

    def __init__(self, losses=(2, 5)):
        super().__init__(length=8, truncates=True)
        self.losses = losses

    def info(self):
        return {"lives": 3 - sum(self.t >= loss for loss in self.losses)}

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        return observation, 10.0, info["lives"] == 0, truncated, info


class Dense(gym.vector.VectorEnv):
    """Counts like `Counting`, in episodes of 3 + slot steps. It gives one dense final observation, and no mask."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = box(2), spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        assert not options, "it cannot reset part of its batch"
        self.clock = np.zeros((self.num_envs, 2), np.float32)
        return self.clock, {}

    def step(self, actions):
        self.clock[:, 1] += 1
        over = self.clock[:, 1] >= 3 + np.arange(self.num_envs)
        info = {"final_obs": self.clock.copy()} if over.any() else {}
        self.clock[over] = (self.clock[over] + 1) * [1, 0]
        return self.clock, np.ones(self.num_envs), np.zeros_like(over), over, info


class Faulty(Toy):
    """Does `fault` at its `at`-th step, in the actor `victim`. With a `marker` file, only once in the whole run."""

    observation_space = box(1, low=0, high=1)

    def __init__(self, fault="raise", at=50, marker=None, victim=0, actor_id=0, rank=0):
        super().__init__()
        self.fault, self.at, self.marker, self.steps = fault, at, marker, 0
        self.chosen = victim in ("all", f"rank {rank}", actor_id)

    def step(self, action):
        result, self.steps = list(super().step(action)), self.steps + 1
        if self.chosen and self.steps == self.at and not (self.marker and os.path.exists(self.marker)):
            if self.marker:
                Path(self.marker).touch()
            match self.fault:
                case "raise":
                    raise ArithmeticError("the simulator broke")
                case "block":
                    time.sleep(1e6)
                case "crash":
                    os._exit(7)
                case "shape":
                    result[0] = np.zeros(3, np.float32)
        if self.chosen and self.fault == "numbers":
            result[0] = result[0] * (np.inf if self.steps == self.at else 1)
            result[1] = np.nan if self.steps == 2 * self.at + 1 else 1.0
        return tuple(result)


class BrokenReset(Toy):
    def reset(self, **settings):
        raise ArithmeticError("the simulator will not start")


class Slow(Toy):
    def __init__(self, seconds=0.2, slow_rank=None, rank=0):
        super().__init__()
        self.seconds = seconds * (10 if rank == slow_rank else 1)

    def reward(self, action):
        time.sleep(self.seconds)
        return float(action)


class Closing(Toy):
    """Leaves a file in `folder` when it has closed, unless it was only tried before the run."""

    def __init__(self, folder, seconds=0.5, env_index=0):
        super().__init__()
        self.folder, self.seconds, self.was_tried = folder, seconds, env_index < 2

    def close(self):
        if not self.was_tried:
            time.sleep(self.seconds)
            Path(self.folder, f"closed-{os.getpid()}-{id(self)}").touch()


class Large(Toy):
    def __init__(self, side=183):
        super().__init__()
        self.observation_space, self.frame = image(side, side, 3), np.zeros((side, side, 3), np.uint8)

    def observe(self):
        return self.frame


class Jitter(gym.Wrapper):
    def step(self, action):
        if random.random() < 0.02:
            time.sleep(random.random() * 0.01)
        return self.env.step(action)


class Levels(Toy):
    """Pays its level for each step. A new level counts from the next reset."""

    def __init__(self, level=0, length=4):
        super().__init__(length)
        self.level = level

    def raise_level(self, by):
        self.level += by

    def reset(self, **arguments):
        self.pay = self.level
        return super().reset(**arguments)

    def reward(self, action):
        return float(self.pay)


class Opposed(Toy):
    """Pays for one of the two actions. It names each success, but only half of its failures."""

    def __init__(self, wanted=1):
        super().__init__(length=1)
        self.wanted, self.won = wanted, False

    def reward(self, action):
        self.won = action == self.wanted
        return float(self.won)

    def info(self):
        return {"is_success": self.won} if self.t and (self.won or self.np_random.random() < 0.5) else {}
