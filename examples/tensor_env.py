"""A tensor env: drones that must fly to a point and hover there, in a wind that only the critic is told of.

actorlearner train examples/tensor_env.toml
"""

import torch
from gymnasium import spaces

SECONDS = 0.05  # of one step
GRAVITY = 9.8
TIME_LIMIT = 200
# Of each part of the state: position, velocity, tilt, spin and wind start within these of zero.
START = (1.5, 1.5, 0.5, 0.5, 0.5, 0.5, 2.0, 2.0)


class Drones:
    """Flies in a plane, on two rotors each. No line of `step` reads a tensor's value, so it never waits for a GPU."""

    single_observation_space = spaces.Dict(
        policy=spaces.Box(-float("inf"), float("inf"), (7,)), critic=spaces.Box(-2, 2, (2,))
    )
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, device):
        self.num_envs = num_envs
        self.device = device
        self.generator = torch.Generator(device)
        self.start = torch.tensor(START, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self._new_states()
        self.steps = torch.zeros(self.num_envs, device=self.device)
        return self._observe(), {}

    def step(self, actions):
        x, y, vx, vy, tilt, spin, wind_x, wind_y = self.state.unbind(1)
        left, right = actions.unbind(1)
        thrust = GRAVITY * (1 + (left + right) / 2)
        vx = vx + SECONDS * (wind_x - thrust * tilt.sin() - 0.3 * vx)
        vy = vy + SECONDS * (wind_y + thrust * tilt.cos() - GRAVITY - 0.3 * vy)
        spin = spin + SECONDS * (10 * (right - left) - spin)
        x, y, tilt = x + SECONDS * vx, y + SECONDS * vy, tilt + SECONDS * spin
        self.state = torch.stack([x, y, vx, vy, tilt, spin, wind_x, wind_y], 1)
        self.steps += 1

        distance = torch.hypot(x, y)
        rewards = 1 / (1 + 2 * distance)
        terminated, truncated = distance > 5, self.steps >= TIME_LIMIT
        info = {"final_obs": self._observe(), "is_success": distance < 0.25}

        # Those that have ended start again in this same step.
        ended = terminated | truncated
        self.state = torch.where(ended[:, None], self._new_states(), self.state)
        self.steps.masked_fill_(ended, 0)
        return self._observe(), rewards, terminated, truncated, info

    def _new_states(self):
        return self.start * (2 * torch.rand(self.num_envs, 8, generator=self.generator, device=self.device) - 1)

    def _observe(self):
        motion, tilt, spin, wind = self.state.split([4, 1, 1, 2], 1)
        return {"policy": torch.cat([motion, tilt.sin(), tilt.cos(), spin], 1), "critic": wind}
