"""Adapts envs that are vectorised already: Gymnasium's, in any autoreset mode, and those of Stable-Baselines3."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.envs.adapters.adapter import EnvDescription, LocalAdapter, NoSuchAttribute, Options, Seeds, layers
from actorlearner.envs.adapters.infos import Info, Infos, per_env
from actorlearner.envs.adapters.step_arrays import lists_rows
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
_CHECKED_RESETS = 10
_Sequences = type[list] | tuple[type[list], type[tuple]]  # the types that may hold a value for each env


class VectorAdapter(LocalAdapter):
    """Steps a batch in its own mode, until `reset_as_they_end` is called."""

    def __init__(self, env: Any, size: int, for_training: bool, has_halves: bool = False) -> None:
        """An env that `has_halves` steps in threads of its own, between its `send` and its `recv`."""
        metadata = getattr(env, "metadata", {})
        # The attribute comes first, since ALE keeps the mode in a metadata dict that all vector envs share.
        mode = getattr(env, "autoreset_mode", None) or metadata.get("autoreset_mode")
        description = EnvDescription(
            env.single_observation_space if hasattr(env, "single_observation_space") else env.observation_space,
            env.single_action_space if hasattr(env, "single_action_space") else env.action_space,
            mode_named(mode or AutoresetMode.NEXT_STEP),
            metadata,
            getattr(env, "render_mode", None),
            declares_mode=mode is not None,
        )
        super().__init__(size, description, for_training)
        self.env = env
        self._has_halves = has_halves
        self._resets_in_part = False
        self._resets_to_check = _CHECKED_RESETS

    def reset_as_they_end(self) -> None:
        """Turns the batch into a SAME_STEP one. It must honour `reset_mask`."""
        self._resets_in_part = True
        self.description.autoreset_mode = AutoresetMode.SAME_STEP

    def allocate(self, leaves: list[Leaf]) -> None:
        super().allocate(leaves)
        self.arrays.observations.borrows = self.for_training and not self._resets_in_part

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> Infos:
        if not _all_equal(options):
            raise UsageError("the envs of a natively vectorised batch share their reset options. Give all the same.")
        shared = options[0] if mask is None else {**(options[0] or {}), "reset_mask": mask}
        observations, info = self._seeded_reset(seeds, {} if shared is None else {"options": shared})
        self.arrays.observations.write(observations)
        return info

    def _seeded_reset(self, seeds: Seeds, arguments: Mapping[str, object]) -> tuple[object, Info]:
        first = seeds[0]
        if seeds == ([None] * self.size if first is None else list(range(first, first + self.size))):
            return self.env.reset(seed=first, **arguments)
        # Gymnasium's own batches take a list and ALE an array. One with a single generator takes neither.
        for form in (list, np.array):
            try:
                return self.env.reset(seed=form(seeds), **arguments)
            except (TypeError, gym.error.Error):
                continue
        mixed = np.random.SeedSequence([seed for seed in seeds if seed is not None]).generate_state(1)[0]
        return self.env.reset(seed=int(mixed) >> 1, **arguments)

    def send(self, actions: object) -> None:
        self._actions = actions
        if self._has_halves:
            self.env.send(actions)

    def recv(self) -> Infos:
        result = self.env.recv() if self._has_halves else self.env.step(self._actions)
        if len(result) != 5:
            raise UsageError(
                f"the vector env's step returns {len(result)} values, as in the old Gym API. Make it return "
                "(observations, rewards, terminated, truncated, info), or give a factory of single envs."
            )
        observations, rewards, terminated, truncated, info = result
        self.arrays.observations.write(observations)
        self.arrays.write_outcomes(rewards, terminated, truncated)
        if "final_obs" in info:
            info = dict(info)
            self._write_finals(info.pop("final_obs"), info.pop("_final_obs", True))  # ALE gives every row and no mask
        elif self._resets_in_part and (ended := self.arrays.ended()).any():
            self._write_finals(observations, True)
            return self._reset_ended(ended, per_env(info, self.size))
        return info

    def _write_finals(self, finals: object, given: object) -> None:
        rows = (self._finals_to_keep() & as_array(given).astype(bool)).nonzero()[0]
        self.arrays.has_final[rows] = True
        if lists_rows(finals):
            for row in rows.tolist():
                self.arrays.final_observations.write_row(row, finals[row])
        elif len(rows):
            self.arrays.final_observations.write(finals, rows)

    def _reset_ended(self, ended: np.ndarray, infos: list[Info]) -> list[Info]:
        finals = {row: self._final_info(row, infos[row]) for row in np.flatnonzero(ended).tolist()}
        observations, info = self.env.reset(options={"reset_mask": ended.copy()})
        if self._resets_to_check and not ended.all():
            self._check_that_others_stay(observations, ~ended)
        self.arrays.observations.write(observations, ended)
        fresh = per_env(info, self.size)
        return [{**fresh[row], "final_info": finals[row]} if row in finals else infos[row] for row in range(self.size)]

    def _check_that_others_stay(self, observations: object, others: np.ndarray) -> None:
        """Warns of an env that ignores `reset_mask`. One with noisy sensors looks the same, so it is not refused."""
        self._resets_to_check -= 1
        arrays = self.arrays.observations.arrays
        before = {key: array[others] for key, array in arrays.items()}
        self.arrays.observations.write(observations, others)
        if not all(_same(before[key], array[others]) for key, array in arrays.items()):
            self._resets_to_check = 0
            log.warning(
                'reset(options={"reset_mask": ...}) has changed observations outside the mask. If it resets '
                "those envs too, their steps are learned wrongly: honour the mask, or use AutoresetMode.SAME_STEP."
            )
        for key, array in arrays.items():
            array[others] = before[key]

    def get_attr(self, rows: list[int], name: str) -> list[object]:
        if name in ("observation_space", "action_space", "render_mode"):
            return [getattr(self.description, name)] * len(rows)
        return self._rows_of(self._attribute(name), rows, list)

    def examine(self, rows: list[int], function: Callable[..., object]) -> list[object]:
        return [function(self.env)] * len(rows)

    def set_attr(self, rows: list[int], name: str, values: list[object]) -> None:
        owner = (self._owners(name) or [self.env])[0]
        current = getattr(owner, name, None)
        if self._has_rows(current, list):
            for row, value in zip(rows, values, strict=True):
                current[row] = value
        elif len(set(rows)) == self.size and _all_equal(values):
            setattr(owner, name, values[0])
        else:
            raise UsageError(
                f"{name!r} is shared by the {self.size} envs of a natively vectorised batch. "
                "Give all of them the same value, or make it an array with a row for each env."
            )

    def call(self, rows: list[int], name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        if not callable(method := self._attribute(name)):
            return self.get_attr(rows, name)
        return self._rows_of(method(*args, **kwargs), rows, (list, tuple))

    def is_data(self, rows: list[int], name: str) -> list[bool]:
        return [bool(self._owners(name)) and not callable(self._attribute(name))] * len(rows)

    def action_masks(self, rows: list[int], actions: Actions) -> np.ndarray | list[np.ndarray]:
        if not self._owners("action_masks"):
            return super().action_masks(rows, actions)
        masks = found() if callable(found := self._attribute("action_masks")) else found
        if lists_rows(masks):
            return [actions.flat_mask(masks[row]) for row in rows]
        return actions.flat_mask(masks, (self.size,))[rows]

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        envs = getattr(layers(self.env)[-1], "envs", [None] * self.size)
        return [any(isinstance(layer, wrapper) for layer in layers(self.env) + layers(envs[row])) for row in rows]

    def _owners(self, name: str) -> list[object]:
        return [layer for layer in layers(self.env) if hasattr(layer, name)]

    def _attribute(self, name: str) -> object:
        if owners := self._owners(name):
            return getattr(owners[0], name)
        if name == "set_wrapper_attr":
            return self._set_wrapper_attr
        raise NoSuchAttribute(f"the env has no attribute {name!r}")

    def _set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Stands in for the method of single envs, so that a user's call works whichever form of the env is stepped."""
        if not (owners := self._owners(name) or layers(self.env)[-1:] * force):
            return False
        current = getattr(owners[0], name, None)
        if isinstance(current, np.ndarray) and current.shape == (self.size, *np.shape(value)):  # a row for each env
            current[:] = value
        else:
            setattr(owners[0], name, value)
        return True

    def _has_rows(self, value: object, sequences: _Sequences) -> TypeGuard[np.ndarray | list[object]]:
        if isinstance(value, np.ndarray):
            return value.shape[:1] == (self.size,)
        return isinstance(value, sequences) and len(value) == self.size

    def _rows_of(self, value: object, rows: list[int], sequences: _Sequences) -> list[object]:
        return [value[row] for row in rows] if self._has_rows(value, sequences) else [value] * len(rows)


class GatheredAdapter(VectorAdapter):
    """Adapts a batch such as Gymnasium's SyncVectorEnv, whose attributes live in the plain envs that it holds."""

    def get_attr(self, rows: list[int], name: str) -> list[object]:
        if not self._envs_have(name):
            return super().get_attr(rows, name)
        return self._rows_of(self.env.unwrapped.call("get_wrapper_attr", name), rows, (list, tuple))

    def set_attr(self, rows: list[int], name: str, values: list[object]) -> None:
        if not self._envs_have(name) and self._owners(name):
            return super().set_attr(rows, name, values)
        every = dict(zip(rows, values, strict=True))
        if others := [row for row in range(self.size) if row not in every]:
            every.update(zip(others, self.get_attr(others, name), strict=True))
        self.env.unwrapped.set_attr(name, [every[row] for row in range(self.size)])

    def call(self, rows: list[int], name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        if not self._envs_have(name):
            return super().call(rows, name, args, kwargs)
        if isinstance(self.env.unwrapped, SyncVectorEnv):
            return LocalAdapter.call(self, rows, name, args, kwargs)
        return self._rows_of(self.env.unwrapped.call(name, *args, **kwargs), rows, (list, tuple))

    def has_attr(self, rows: list[int], name: str) -> list[bool]:
        return [self._envs_have(name) or bool(self._owners(name))] * len(rows)

    def _envs_have(self, name: str) -> bool:
        # This is asked first, because an AsyncVectorEnv does not outlive an error.
        batch = self.env.unwrapped
        return batch.has_attr(name) if hasattr(batch, "has_attr") else all(batch.call("has_wrapper_attr", name))


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def mode_named(mode: object) -> AutoresetMode:
    """Returns the mode that an env declares, however that is spelled."""
    for known in AutoresetMode:
        if str(getattr(mode, "value", mode)).replace("_", "").lower() == known.value.lower():
            return known
    raise UsageError(f"the env's autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode.")


def _all_equal(values: Sequence[object]) -> bool:
    return all(value is values[0] or data_equivalence(value, values[0], exact=True) for value in values)


class VecEnvAdapter(LocalAdapter):
    """Adapts a Stable-Baselines3 VecEnv. It is known by its methods, so that nothing here imports torch."""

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
