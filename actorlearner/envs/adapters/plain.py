"""Adapts plain Gymnasium envs, which are stepped one after another in any autoreset mode."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs import old_api
from actorlearner.envs.adapters.adapter import EnvDescription, LocalAdapter, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.adapters.infos import Info
from actorlearner.envs.adapters.step_arrays import split_rows
from actorlearner.errors import EnvFault, UsageError

_SCALARS = (int, float, np.bool_, np.number)


class PlainAdapter(LocalAdapter):
    def __init__(
        self, envs: list[gym.Env], mode: AutoresetMode, for_training: bool, on_progress: Callable[[], None]
    ) -> None:
        env = envs[0]
        description = EnvDescription(env.observation_space, env.action_space, mode, env.metadata, env.render_mode)
        super().__init__(len(envs), description, for_training)
        self.envs = envs
        self.on_progress = on_progress
        self._ended: set[int] = set()  # the envs that wait for a reset, outside SAME_STEP mode
        self._cut: list[int] = []  # the envs that the next step truncates

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> list[Info]:
        infos: list[Info] = [{} for _ in self.envs]
        try:
            for row in range(self.size) if mask is None else np.flatnonzero(mask).tolist():
                chosen = {} if options[row] is None else {"options": deepcopy(options[row])}
                observation, infos[row] = self._reset_one(row, seed=seeds[row], **chosen)
                self.arrays.observations.write_row(row, observation)
                self.on_progress()
        except Exception as error:
            self._name_env(error, "reset", row)
            raise
        return infos

    def recv(self) -> list[Info]:
        arrays, ended, progress = self.arrays, self._ended, self.on_progress
        arrays.terminated.fill(False)
        arrays.truncated.fill(False)
        arrays.has_final.fill(False)
        column, shape, dtype = self._only_column
        cut, self._cut = self._cut, []
        actions = split_rows(self.description.action_space, self._actions, self.size)
        rewards, infos = [], []
        try:
            for row, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
                result = self._filler_step(row) if ended and row in ended else env.step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                except (ValueError, TypeError):
                    observation, reward, terminated, truncated, info = old_api.step_result(result)
                rewards.append(reward if type(reward) is float else _number(reward, "reward"))
                if cut and row in cut:
                    truncated = True
                if terminated is not False or truncated is not False:
                    terminated, truncated = _number(terminated, "terminated"), _number(truncated, "truncated")
                    if terminated or truncated:
                        arrays.terminated[row], arrays.truncated[row] = terminated, truncated
                        observation, info = self._end_episode(row, observation, terminated, info)
                if type(observation) is np.ndarray and observation.dtype is dtype and observation.shape == shape:
                    column[row] = observation
                else:
                    arrays.observations.write_row(row, observation)
                infos.append(info)
                progress()
        except Exception as error:
            self._name_env(error, "step", row)
            old_api.note_old_step(error)
            raise
        arrays.rewards[:] = rewards
        return infos

    @cached_property
    def _only_column(self) -> tuple[np.ndarray, tuple[int, ...] | None, np.dtype]:
        """Returns where an observation that is one array goes, since `write_row` can cost a tenth of a step."""
        leaf, *others = self.arrays.observations.leaves
        dtype = np.dtype(leaf.dtype.type)  # NumPy's own instance, which one that has been pickled is not
        return self.arrays.observations.arrays[leaf.key], None if others else leaf.shape, dtype

    def _reset_one(self, row: int, **arguments: Any) -> tuple[object, Info]:
        self._ended.discard(row)
        result = self.envs[row].reset(**arguments)
        if type(result) is tuple and len(result) == 2 and type(result[1]) is dict and not result[1]:
            return result
        return old_api.reset_result(result, self.description.observation_space)

    def _end_episode(self, row: int, observation: object, terminated: object, info: Info) -> tuple[object, Info]:
        if self.description.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._ended.add(row)
            return observation, info
        # Both are copied before the reset, which may overwrite them in place.
        if not terminated or self._keeps_terminal():
            self.arrays.final_observations.write_row(row, observation)
            self.arrays.has_final[row] = True
        final_info = self._final_info(row, info)
        observation, info = self._reset_one(row)
        return observation, {**info, "final_info": final_info} if final_info or info or not self.for_training else info

    def _filler_step(self, row: int) -> tuple[Any, ...]:
        if self.description.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"env {self.first_env + row} has ended and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) before the next step.'
            )
        observation, info = self._reset_one(row)
        return observation, 0.0, False, False, info

    def _name_env(self, error: Exception, method: str, row: int) -> None:
        """Makes an error say which env it came from."""
        if isinstance(error, EnvFault):
            error.args = (f"env {self.first_env + row}: {error}",)
        else:
            error.add_note(f"(in the {method} of env {self.first_env + row})")

    def truncate(self, rows: list[int]) -> list[bool]:
        self._cut += rows
        return [True] * len(rows)

    def get_attr(self, rows: list[int], name: str) -> list[object]:
        try:
            return [self.envs[row].get_wrapper_attr(name) for row in rows]
        except AttributeError as error:
            raise NoSuchAttribute(f"the env has no attribute {name!r}: {error}") from None

    def is_data(self, rows: list[int], name: str) -> list[bool]:
        return [not callable(found) for found in self.get_attr(rows, name)]

    def examine(self, rows: list[int], function: Callable[..., object]) -> list[object]:
        return [function(self.envs[row]) for row in rows]

    def set_attr(self, rows: list[int], name: str, values: list[object]) -> None:
        for row, value in zip(rows, values, strict=True):
            self.envs[row].set_wrapper_attr(name, value)

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        return [any(isinstance(layer, wrapper) for layer in layers(self.envs[row])) for row in rows]


def _number(value: object, name: str) -> float | np.bool_ | np.number:
    """Returns a reward or a flag as a scalar. An array's own truth would say nothing of the value that it holds."""
    if isinstance(value, _SCALARS):
        return value
    try:
        return float(as_array(value).item())
    except (ValueError, TypeError):
        if value is None and name != "reward":
            return False
        hint = " If those are several agents', add --tuple-agents." * isinstance(value, list | tuple)
        raise EnvFault(f"step must return one number as its {name}, not {value!r}.{hint}") from None
