"""Hosts plain envs, stepped one after another."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.envs.pool.host import Description, Host, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.pool.infos import Info
from actorlearner.envs.pool.table import Table
from actorlearner.errors import UsageError


class Loop(Host):
    def __init__(self, envs: list[gym.Env], first: int, mode: AutoresetMode) -> None:
        self._envs, self._first, self._mode = envs, first, mode
        self._ended = [False] * len(envs)
        env = envs[0]
        self.description = Description(env.observation_space, env.action_space, mode, env.metadata, env.render_mode)
        for row, other in enumerate(envs[1:], 1):
            self.description.require_same_spaces(other, first + row)

    def reset(self, table: Table, seeds: Seeds, options: Options, mask: np.ndarray | None) -> list[Info]:
        infos: list[Info] = [{} for _ in self._envs]
        try:
            for row, env in enumerate(self._envs):
                if mask is None or mask[row]:
                    observation, infos[row] = env.reset(seed=seeds[row], options=deepcopy(options[row]))
                    table.observations.write_row(row, observation)
                    self._ended[row] = False
        except Exception as error:
            error.add_note(f"(in the reset of env {self._first + row})")
            raise
        return infos

    def step(self, table: Table) -> list[Info]:
        same_step, ended, write = self._mode is AutoresetMode.SAME_STEP, self._ended, table.observations.write_row
        rewards, terminations, truncations = (
            table.rewards.arrays[0],
            table.terminated.arrays[0],
            table.truncated.arrays[0],
        )
        for column in (rewards, terminations, truncations):
            column.fill(0)
        infos = []
        try:
            for row, (env, action) in enumerate(zip(self._envs, table.actions.read_rows(), strict=True)):
                if ended[row]:
                    observation, info = self._restart(row)
                else:
                    observation, reward, terminated, truncated, info = env.step(action)
                    rewards[row] = reward if type(reward) is float else float(np.asarray(reward).item())
                    if terminated or truncated:
                        terminations[row], truncations[row] = bool(terminated), bool(truncated)
                        if same_step:
                            observation, info = self._finish(table, row, observation, info)
                        else:
                            ended[row] = True
                write(row, observation)
                infos.append(info)
        except Exception as error:
            error.add_note(f"(in the step of env {self._first + row})")
            raise
        return infos

    def _restart(self, row: int) -> tuple[Any, Info]:
        if self._mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"env {self._first + row} has ended and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) before the next step.'
            )
        self._ended[row] = False
        return self._envs[row].reset()

    def _finish(self, table: Table, row: int, observation: Any, info: Info) -> tuple[Any, Info]:
        # Both are copied before the reset, which may overwrite them in place.
        table.final_observations.write_row(row, observation)
        table.has_final[row] = True
        final_info = deepcopy(info) if info else {}
        observation, info = self._envs[row].reset()
        return observation, {**info, "final_info": final_info}

    def get_attr(self, rows: list[int], name: str) -> list[Any]:
        try:
            return [self._envs[row].get_wrapper_attr(name) for row in rows]
        except AttributeError as error:
            raise NoSuchAttribute(f"the env has no attribute {name!r}: {error}") from None

    def set_attr(self, rows: list[int], name: str, values: list[Any]) -> None:
        for row, value in zip(rows, values, strict=True):
            self._envs[row].set_wrapper_attr(name, value)

    def call(self, rows: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [found(*args, **kwargs) if callable(found) else found for found in self.get_attr(rows, name)]

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        return [any(isinstance(layer, wrapper) for layer in layers(self._envs[row])) for row in rows]
