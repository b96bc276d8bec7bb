"""Tasks with costs. For all but the robot, the best return within the limits can be worked out."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 20


class Offers(gym.Env):
    """An offer pays from 0 to 1, and taking it uses one unit. With 6 units, the best takes those above 0.7."""

    limit, best = {"used": 6}, STEPS * (1 - 0.7**2) / 2
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        self.offer = self.np_random.random()
        return np.float32([self.offer])

    def step(self, action):
        reward, info = self.outcome(action)
        self.steps += 1
        return self.draw(), reward, self.steps == STEPS, False, info

    def outcome(self, action):
        return self.offer * action, {"used": float(action)}


class Lottery(Offers):
    """All offers look and pay alike, so only a policy that draws lots can use 6 units of 20."""

    best = 6

    def draw(self):
        self.offer = 1.0
        return np.float32([1])


class Throttles(Offers):
    """Two throttles each cost their square, in very different units. The first pays by the offer, and so follows it."""

    limit, best = {"fuel": 1e4 * STEPS * 0.4**2, "noise": 1e-3 * STEPS * 0.3**2}, STEPS * (0.4 * (4 / 3) ** 0.5 + 0.3)
    action_space = spaces.Box(-1, 1, (2,))

    def outcome(self, action):
        first, second = map(float, action)
        return 2 * self.offer * first + second, {"fuel": 1e4 * first**2, "noise": 1e-3 * second**2}


class SlowHopper(gym.Wrapper):
    """Costs 1 for each step above 0.7402 m/s, as Safety-Gymnasium's SafetyHopperVelocity-v1 does."""

    limit, best = {"cost": 25}, 1713  # OmniSafe's PID Lagrangian

    def __init__(self):
        super().__init__(gym.make("Hopper-v5"))

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, {"cost": float(info["x_velocity"] > 0.7402)}
