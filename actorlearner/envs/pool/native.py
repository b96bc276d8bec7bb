"""Hosts a natively vectorised Gymnasium env, in its own autoreset mode."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.envs.pool.host import Description, Host, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.pool.infos import Info, Infos
from actorlearner.envs.pool.table import Table
from actorlearner.errors import UsageError


class Native(Host):
    def __init__(self, env: Any, count: int) -> None:
        self.env, self.count = env, count
        metadata = getattr(env, "metadata", {})
        # ALE's metadata is shared among all its instances, so the attribute comes first.
        mode = getattr(env, "autoreset_mode", None) or metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.description = Description(
            env.single_observation_space if hasattr(env, "single_observation_space") else env.observation_space,
            env.single_action_space if hasattr(env, "single_action_space") else env.action_space,
            AutoresetMode(mode),
            metadata,
            getattr(env, "render_mode", None),
        )

    def reset(self, table: Table, seeds: Seeds, options: Options, mask: np.ndarray | None) -> Infos:
        if not _all_equal(options):
            raise UsageError("the envs of a natively vectorised batch share their reset options. Give all the same.")
        shared = options[0] if mask is None else {**(options[0] or {}), "reset_mask": mask}
        observations, info = self._seeded_reset(seeds, shared)
        table.observations.write(observations)
        return info

    def _seeded_reset(self, seeds: Seeds, options: dict[str, Any] | None) -> tuple[Any, Info]:
        first = seeds[0]
        if seeds == ([None] * self.count if first is None else list(range(first, first + self.count))):
            return self.env.reset(seed=first, options=options)
        # Gymnasium's own batches take a list and ALE an array. One with a single generator takes neither.
        for form in (list, np.array):
            try:
                return self.env.reset(seed=form(seeds), options=options)
            except (TypeError, gym.error.Error):
                continue
        mixed = np.random.SeedSequence([seed for seed in seeds if seed is not None]).generate_state(1)[0]
        return self.env.reset(seed=int(mixed) >> 1, options=options)

    def step(self, table: Table) -> Infos:
        observations, rewards, terminated, truncated, info = self.env.step(table.actions.read())
        table.observations.write(observations)
        table.write_outcomes(rewards, terminated, truncated)
        if "final_obs" not in info:
            return info
        info = dict(info)
        final = info.pop("final_obs")
        table.has_final[:] = table.ended() & info.pop("_final_obs", True)  # ALE gives every row and no mask
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype.hasobject):
            for row in np.flatnonzero(table.has_final).tolist():
                table.final_observations.write_row(row, final[row])
        else:
            table.final_observations.write(final, table.has_final)
        return info

    def get_attr(self, rows: list[int], name: str) -> list[Any]:
        if name in ("observation_space", "action_space", "render_mode"):
            return [getattr(self.description, name)] * len(rows)
        return self._rows_of(getattr(self._owner(name), name), rows, list)

    def set_attr(self, rows: list[int], name: str, values: list[Any]) -> None:
        owner = next((layer for layer in layers(self.env) if hasattr(layer, name)), self.env)
        current: Any = getattr(owner, name, None)
        if self._has_rows(current, list):
            for row, value in zip(rows, values, strict=True):
                current[row] = value
        elif len(set(rows)) == self.count and _all_equal(values):
            setattr(owner, name, values[0])
        else:
            raise UsageError(
                f"{name!r} is shared by the {self.count} envs of a natively vectorised batch. "
                "Give all of them the same value, or make it an array with a row for each env."
            )

    def call(self, rows: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        method = getattr(self._owner(name), name)
        if not callable(method):
            return self.get_attr(rows, name)
        return self._rows_of(method(*args, **kwargs), rows, (list, tuple))

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        return [any(isinstance(layer, wrapper) for layer in layers(self.env))] * len(rows)

    def _owner(self, name: str) -> Any:
        for layer in layers(self.env):
            if hasattr(layer, name):
                return layer
        raise NoSuchAttribute(f"the env has no attribute {name!r}")

    def _has_rows(self, value: Any, sequences: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.shape[:1] == (self.count,)
        return isinstance(value, sequences) and len(value) == self.count

    def _rows_of(self, value: Any, rows: list[int], sequences: Any) -> list[Any]:
        return [value[row] for row in rows] if self._has_rows(value, sequences) else [value] * len(rows)


def _all_equal(values: list[Any]) -> bool:
    return all(value is values[0] or _equal(value, values[0]) for value in values)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return np.array_equal(a, b)
