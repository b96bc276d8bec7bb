"""Two goal envs that pay -1 for each step away from the goal, which random actions all but never reach."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlipping(gym.Env):
    """Each action flips one bit, and the episode ends when all are as desired (Andrychowicz et al. 2017)."""

    def __init__(self, bits: int = 20) -> None:
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == len(self.state), {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def observe(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal}


class Docking(gym.Env):
    """A point with momentum is pushed about a cube of four dimensions, and should be at the goal after 40 steps."""

    action_space = spaces.Box(-1, 1, (4,))
    observation_space = spaces.Dict(observation=action_space, achieved_goal=action_space, desired_goal=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 4)).astype(np.float32)
        self.velocity = np.zeros(4, np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.velocity = 0.5 * self.velocity + 0.06 * action
        self.position = np.clip(self.position + self.velocity, -1, 1)
        self.steps += 1
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self.observe(), reward, False, self.steps == 40, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1) - 1.0

    def observe(self):
        return {"observation": self.velocity, "achieved_goal": self.position, "desired_goal": self.goal}
