"""Plain Gymnasium envs, stepped one after another and reset as they end."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from actorlearner.envs.batch import LATE_MASK, EnvBatch, Observations, Step, columns_of, numbers_in
from actorlearner.errors import EnvFault
from actorlearner.spaces import Spaces
from actorlearner.spaces.actions import one_of
from actorlearner.spaces.observations import MASK


class LoopBatch(EnvBatch):
    def __init__(self, make: Callable[[], gym.Env], size: int, frames: int, on_progress: Callable[[], None]) -> None:
        super().__init__(size)
        self.envs: list[gym.Env] = []
        with ExitStack() as opened:
            for _ in range(size):
                self.envs.append(make())
                opened.callback(self.envs[-1].close)
                on_progress()
            env = self.envs[0]
            mask: Any = "method" if env.has_wrapper_attr("action_masks") else None
            if env.has_wrapper_attr("stack_size"):  # Gymnasium's FrameStackObservation
                frames = int(env.get_wrapper_attr("stack_size"))
            self.spaces = Spaces(env.observation_space, env.action_space, mask, frames)
            self._opened = opened.pop_all()
        self._actions: Any = None

    def _reset(self, seed: int) -> Observations:
        for slot, env in enumerate(self.envs):
            observation, info = self._reset_one(slot, seed=seed + slot)
            if slot == 0:
                if self.spaces.mask is None and MASK in info:
                    self.spaces = Spaces(env.observation_space, env.action_space, "info", self.spaces.frames)
                self._obs = self._blank(self.size)
            self._write(self._obs, slot, slot, observation, info)
            self.on_progress()
        return self._obs

    def send(self, actions: Any) -> None:
        self._actions = actions

    def _recv(self) -> Step:
        size, actions, obs, progress = self.size, self._actions, self._obs, self.on_progress
        each = actions if isinstance(actions, np.ndarray) else [one_of(actions, slot) for slot in range(size)]
        step = Step(obs, np.empty(size), np.zeros(size, bool), np.zeros(size, bool), np.ones(size, bool))
        lives = step.lives = np.zeros(size) if self.terminal_on_life_loss else None
        finals, final_infos, rewards = [], [], []
        # One array with no mask is the usual observation, and a call of `_write` can cost a tenth of a step.
        leaf = self.spaces.leaves[0]
        rows, shape, dtype = obs[leaf.key], None if leaf.path or self.spaces.mask else leaf.shape, leaf.dtype
        for slot, (env, action) in enumerate(zip(self.envs, each, strict=True)):
            result = env.step(action)
            try:
                observation, reward, terminated, truncated, info = result
                rewards.append(reward if type(reward) is float else np.asarray(reward, float).item())
            except (ValueError, TypeError):
                raise self.fault(
                    slot, "step must return (observation, one reward, terminated, truncated, info)."
                ) from None
            if lives is not None:
                if "lives" not in info:
                    step.lives = None
                lives[slot] = info.get("lives", 0)
            if terminated or truncated:
                step.terminated[slot], step.truncated[slot] = terminated, truncated
                final_infos.append(numbers_in(info))
                if not terminated:  # copied now: the env may reuse its arrays in reset
                    finals.append(self._blank(1))
                    self._write(finals[-1], 0, slot, observation, info)
                observation, info = self._reset_one(slot)
            plain = type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape
            if plain and MASK not in info:
                rows[slot] = observation
            else:
                self._write(obs, slot, slot, observation, info)
            progress()
        step.reward[:] = rewards
        if finals:
            step.final_obs = {key: np.concatenate([final[key] for final in finals]) for key in obs}
        step.final_info = columns_of(final_infos)
        return step

    def close(self) -> None:
        self._opened.close()

    def _reset_one(self, slot: int, **seed: Any) -> tuple[Any, dict[str, Any]]:
        result = self.envs[slot].reset(**seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise self.fault(slot, "reset must return (observation, info).")
        return result

    def _blank(self, rows: int) -> Observations:
        leaves = self.spaces.leaves + self.spaces.mask_leaves
        return {leaf.key: np.ones((rows, *leaf.shape), leaf.dtype) for leaf in leaves}

    def _write(self, into: Observations, row: int, slot: int, observation: Any, info: Mapping[str, Any]) -> None:
        spaces = self.spaces
        try:
            for leaf in spaces.leaves:
                value = leaf.pick(observation) if leaf.path else observation
                fits = type(value) is np.ndarray and value.shape == leaf.shape and value.dtype == leaf.dtype
                into[leaf.key][row] = value if fits else leaf.check(value)
            if spaces.mask == "method":
                masks = self.envs[slot].get_wrapper_attr("action_masks")
                into[MASK][row] = spaces.actions.flat_mask(masks() if callable(masks) else masks)
            elif spaces.mask:
                holder = observation if spaces.mask == "observation" else info
                if MASK in holder:
                    into[MASK][row] = spaces.actions.flat_mask(holder[MASK])
                elif into is self._obs:  # a final observation needs none
                    raise EnvFault(f"the {spaces.mask} has no {MASK}, though it had one after reset.")
            elif MASK in info:
                raise EnvFault(LATE_MASK)
        except EnvFault as error:
            raise self.fault(slot, error) from None
