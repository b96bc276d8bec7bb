"""Hosts a Stable-Baselines3 VecEnv. It is known by its methods, so that nothing here imports torch."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.envs.pool.host import Description, Host, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.pool.infos import Info
from actorlearner.envs.pool.table import Table
from actorlearner.errors import UsageError


def is_vec_env(env: Any) -> bool:
    return hasattr(env, "env_method") and hasattr(env, "step_wait")


class HostedVecEnv(Host):
    def __init__(self, env: Any) -> None:
        self._env, self._inner = env, layers(env, "venv")[-1]
        mode = AutoresetMode.SAME_STEP
        metadata, render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        self.description = Description(env.observation_space, env.action_space, mode, metadata, render_mode)

    def reset(self, table: Table, seeds: Seeds, options: Options, mask: np.ndarray | None) -> list[Info]:
        if mask is not None:
            raise UsageError("a Stable-Baselines3 VecEnv cannot reset some of its envs. Leave out `reset_mask`.")
        if seeds[0] is not None:
            self._env.seed(seeds[0])
        if any(seed is not None for seed in seeds):
            self._inner._seeds = seeds  # VecEnv has no public way to give each env a seed of one's choice
        if any(options):
            self._env.set_options([each or {} for each in options])
        table.observations.write(self._env.reset())
        return [self._reset_info(row) for row in range(len(seeds))]

    def step(self, table: Table) -> list[Info]:
        observations, rewards, dones, given = self._env.step(table.actions.read())
        table.observations.write(observations)
        dones = np.asarray(dones, bool)
        truncated = np.zeros_like(dones)
        infos = list(given)
        for row in np.flatnonzero(dones).tolist():
            info = dict(infos[row])
            truncated[row] = info.pop("TimeLimit.truncated", False)
            if (final := info.pop("terminal_observation", None)) is not None:
                table.final_observations.write_row(row, final)
                table.has_final[row] = True
            infos[row] = {**self._reset_info(row), "final_info": info}
        table.write_outcomes(rewards, dones & ~truncated, truncated)
        return infos

    def _reset_info(self, row: int) -> Info:
        return self._inner.reset_infos[row] if hasattr(self._inner, "reset_infos") else {}

    def get_attr(self, rows: list[int], name: str) -> list[Any]:
        try:
            return self._env.get_attr(name, rows)
        except AttributeError as error:
            raise NoSuchAttribute(f"the env has no attribute {name!r}: {error}") from None

    def has_attr(self, rows: list[int], name: str) -> list[bool]:
        return [self._env.has_attr(name)] * len(rows)

    def set_attr(self, rows: list[int], name: str, values: list[Any]) -> None:
        if all(value is values[0] for value in values):
            self._env.set_attr(name, values[0], rows)
        else:
            for row, value in zip(rows, values, strict=True):
                self._env.set_attr(name, value, [row])

    def call(self, rows: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            return self._env.env_method(name, *args, indices=rows, **kwargs)
        except (AttributeError, TypeError):
            values = self.get_attr(rows, name)
            if any(map(callable, values)):
                raise
            return values

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        return self._env.env_is_wrapped(wrapper, rows)

    def render(self, rows: list[int]) -> list[Any]:
        images = self._env.get_images()
        return [images[row] for row in rows]
