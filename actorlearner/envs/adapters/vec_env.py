"""Adapts a Stable-Baselines3 VecEnv. It is known by its methods, so that nothing here imports torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.envs.adapters.adapter import EnvDescription, LocalAdapter, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.adapters.infos import Info
from actorlearner.errors import UsageError


class VecEnvAdapter(LocalAdapter):
    def __init__(self, env: Any, size: int, for_training: bool) -> None:
        spaces = env.observation_space, env.action_space
        drawing = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        super().__init__(size, EnvDescription(*spaces, AutoresetMode.SAME_STEP, *drawing), for_training)
        self._env = env
        self._inner = layers(env, "venv")[-1]

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> list[Info]:
        if mask is not None:
            raise UsageError("a Stable-Baselines3 VecEnv cannot reset some of its envs. Leave out `reset_mask`.")
        if seeds[0] is not None:
            self._env.seed(seeds[0])
        if any(seed is not None for seed in seeds):
            self._inner._seeds = seeds  # VecEnv has no public way to give each env a seed of one's choice
        if any(options):
            self._env.set_options([each or {} for each in options])
        self.arrays.observations.write(self._env.reset())
        return [self._reset_info(row) for row in range(self.size)]

    def recv(self) -> list[Info]:
        arrays = self.arrays
        observations, rewards, dones, given = self._env.step(self._actions)
        arrays.observations.write(observations)
        arrays.write_outcomes(rewards, dones, np.zeros(self.size))
        infos = list(given)
        for row in np.flatnonzero(dones).tolist():
            info = dict(infos[row])
            if info.pop("TimeLimit.truncated", False):
                arrays.terminated[row], arrays.truncated[row] = False, True
            if (final := info.pop("terminal_observation", None)) is not None:
                arrays.final_observations.write_row(row, final)
                arrays.has_final[row] = True
            infos[row] = {**self._reset_info(row), "final_info": info}
        return infos

    def _reset_info(self, row: int) -> Info:
        return self._inner.reset_infos[row] if hasattr(self._inner, "reset_infos") else {}

    def get_attr(self, rows: list[int], name: str) -> list[object]:
        try:
            return self._env.get_attr(name, rows)
        except AttributeError as error:
            raise NoSuchAttribute(f"the env has no attribute {name!r}: {error}") from None

    def has_attr(self, rows: list[int], name: str) -> list[bool]:
        return [self._env.has_attr(name)] * len(rows)

    def examine(self, rows: list[int], function: Callable[..., object]) -> list[object]:
        return [function(self._env)] * len(rows)

    def set_attr(self, rows: list[int], name: str, values: list[object]) -> None:
        if all(value is values[0] for value in values):
            return self._env.set_attr(name, values[0], rows)
        for row, value in zip(rows, values, strict=True):
            self._env.set_attr(name, value, [row])

    def call(self, rows: list[int], name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        try:
            return self._env.env_method(name, *args, indices=rows, **kwargs)
        except (AttributeError, TypeError):
            values = self.get_attr(rows, name)
            if any(map(callable, values)):
                raise
            return values

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        return self._env.env_is_wrapped(wrapper, rows)

    def render(self, rows: list[int]) -> list[object]:
        images = self._env.get_images()
        return [images[row] for row in rows]
