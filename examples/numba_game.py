"""Moth: a small game, vectorised with Numba.

A moth with inertia flaps in one of four directions, or glides. Each lantern that it reaches is worth 1 and is lit
again somewhere else. Flying out of the garden costs 1 and ends the episode; dawn cuts it short after 200 steps.

    actorlearner train --env examples/numba_game.py:make
"""

from typing import Any

import numba
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

FLAPS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
THRUST, DRAG = 0.03, 0.75
TOP_SPEED = THRUST / (1 - DRAG)
REACH, NIGHT = 0.2, 200

# The state of a game is one row: the moth's place, its velocity and the lantern's place, as x and y each.
MOTH, VELOCITY, LANTERN = 0, 2, 4


@numba.njit
def _start(state: np.ndarray, rng: np.random.Generator) -> None:
    for axis in range(2):
        state[MOTH + axis] = rng.random() - 0.5
        state[VELOCITY + axis] = 0.0
    _light(state, rng)


@numba.njit
def _light(state: np.ndarray, rng: np.random.Generator) -> None:
    for axis in range(2):
        state[LANTERN + axis] = 1.6 * rng.random() - 0.8


@numba.njit
def _observe(state: np.ndarray, out: np.ndarray) -> None:
    for axis in range(2):
        out[MOTH + axis] = state[MOTH + axis]
        out[VELOCITY + axis] = state[VELOCITY + axis] / TOP_SPEED
        out[LANTERN + axis] = state[LANTERN + axis] - state[MOTH + axis]


@numba.njit
def _reset(states: np.ndarray, rng: np.random.Generator, observations: np.ndarray) -> None:
    for game in range(len(states)):
        _start(states[game], rng)
        _observe(states[game], observations[game])


@numba.njit
def _step(
    states: np.ndarray, clocks: np.ndarray, actions: np.ndarray, rng: np.random.Generator, out: tuple[np.ndarray, ...]
) -> None:
    observations, final_observations, rewards, terminated, truncated = out
    for game in range(len(states)):
        state = states[game]
        for axis in range(2):
            state[VELOCITY + axis] = DRAG * state[VELOCITY + axis] + THRUST * FLAPS[actions[game], axis]
            state[MOTH + axis] += state[VELOCITY + axis]
        clocks[game] += 1
        if abs(state[MOTH]) > 1 or abs(state[MOTH + 1]) > 1:
            rewards[game], terminated[game] = -1.0, True
        elif (state[LANTERN] - state[MOTH]) ** 2 + (state[LANTERN + 1] - state[MOTH + 1]) ** 2 < REACH**2:
            rewards[game] = 1.0
            _light(state, rng)
        truncated[game] = clocks[game] >= NIGHT and not terminated[game]
        if terminated[game] or truncated[game]:
            _observe(state, final_observations[game])
            _start(state, rng)
            clocks[game] = 0
        _observe(state, observations[game])


class Moth(VectorEnv):
    """`info["final_obs"]` has a row for every game, which means something where that game has just ended."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.single_observation_space = Box(-2, 2, (6,), np.float32)
        self.single_action_space = Discrete(len(FLAPS))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._states = np.zeros((num_envs, 6), np.float32)
        self._clocks = np.zeros(num_envs, np.int32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        observations = np.empty_like(self._states)
        self._clocks[:] = 0
        _reset(self._states, self.np_random, observations)
        return observations, {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        actions = np.ascontiguousarray(actions, np.int64)
        if actions.shape != (self.num_envs,) or actions.min() < 0 or actions.max() >= len(FLAPS):
            raise ValueError(f"Moth takes {self.num_envs} actions from 0 to {len(FLAPS) - 1}.")  # Numba would not check
        observations, final = np.empty_like(self._states), np.zeros_like(self._states)
        rewards = np.zeros(self.num_envs, np.float32)
        terminated, truncated = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        _step(
            self._states, self._clocks, actions, self.np_random, (observations, final, rewards, terminated, truncated)
        )
        return observations, rewards, terminated, truncated, {"final_obs": final}


def make(num_envs: int) -> Moth:
    return Moth(num_envs)
