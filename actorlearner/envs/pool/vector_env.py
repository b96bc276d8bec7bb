"""Presents the worker pool as a Gymnasium vector env."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from actorlearner.envs.adapters.factory import open_envs
from actorlearner.envs.adapters.infos import Info
from actorlearner.envs.adapters.step_arrays import all_leaves
from actorlearner.envs.pool.pool import EnvSource, WorkerPool
from actorlearner.errors import UsageError


class ProcessVectorEnv(VectorEnv):
    """Runs `num_workers` processes with `envs_per_worker` envs each. See docs/performance.md.

    `env` is a Gymnasium id, an import path or a factory. Each worker hosts a natively vectorised batch where there is
    one, and a loop of plain envs otherwise. `autoreset_mode` is for plain envs: a native batch keeps its own.
    `metadata["autoreset_mode"]` says which applies.
    """

    def __init__(
        self,
        env: EnvSource,
        num_workers: int,
        envs_per_worker: int,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        opener = partial(open_envs, mode=AutoresetMode(autoreset_mode), for_training=False)
        self._pool = WorkerPool(env, num_workers, envs_per_worker, opener)
        found = self._pool.description
        self._pool.allocate(all_leaves(found.observation_space))
        self.num_envs = self._pool.size
        self.single_observation_space = found.observation_space
        self.single_action_space = found.action_space
        self.observation_space = batch_space(found.observation_space, self.num_envs)
        self.action_space = batch_space(found.action_space, self.num_envs)
        self.autoreset_mode = found.autoreset_mode
        self.metadata = {**found.metadata, "autoreset_mode": found.autoreset_mode}
        self.render_mode = found.render_mode
        self.processes = self._pool.workers.processes

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, object] | None = None
    ) -> tuple[Any, Info]:
        """Resets the envs in `options["reset_mask"]`, or all of them. Env i gets `seed + i` or `seed[i]`."""
        seeds: list[int | None]
        if seed is None:
            seeds = [None] * self.num_envs
        elif isinstance(seed, int | Integral):
            seeds = list(range(int(seed), int(seed) + self.num_envs))
        else:
            seeds = [None if each is None else int(each) for each in seed]
        mask = None
        if options and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != bool:
                raise UsageError(f"reset_mask is {mask.dtype} {mask.shape}. Give {self.num_envs} booleans.")
        info = self._pool.reset(seeds, [options] * self.num_envs, mask)
        return self._pool.observations(), info

    def step_async(self, actions: object) -> None:
        """Starts a step and returns at once. `actions` may be changed afterwards."""
        self._pool.send(actions)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Finishes the step. After a `multiprocessing.TimeoutError` it may be called again."""
        info, arrays = self._pool.recv(timeout), self._pool.arrays
        if arrays.has_final.any():
            info["final_obs"], info["_final_obs"] = np.full(self.num_envs, None), arrays.has_final.copy()
            for env, final in self._pool.final_observations():
                info["final_obs"][env] = final
        return self._pool.observations(), arrays.rewards.copy(), arrays.terminated.copy(), arrays.truncated.copy(), info

    def step(self, actions: object) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        self.step_async(actions)
        return self.step_wait()

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """Returns each env's result of the method `name`, or its attribute if that cannot be called."""
        return tuple(self._pool.ask("call", None, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def has_attr(self, name: str) -> bool:
        """Returns whether every env has it."""
        return all(self._pool.ask("has_attr", None, name))

    def set_attr(self, name: str, values: object) -> None:
        """Sets an attribute. A list or tuple holds one value for each env, and anything else goes to all."""
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        self._pool.ask("set_attr", None, name, each=each)

    def render(self) -> tuple[Any, ...]:
        return tuple(self._pool.ask("render", None))

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Gives the envs `timeout` seconds to close, or none with `terminate`, and then kills their workers."""
        if hasattr(self, "_pool"):
            self._pool.close(0 if terminate else timeout)
