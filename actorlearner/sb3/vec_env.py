"""Presents the worker pool as a Stable-Baselines3 VecEnv."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from actorlearner.envs.adapters.factory import open_same_step
from actorlearner.envs.adapters.infos import Info, numbered, renumbered
from actorlearner.envs.adapters.step_arrays import all_leaves
from actorlearner.envs.pool.pool import EnvSource, WorkerPool

Indices = int | Iterable[int] | None


class DistributedVecEnv(VecEnv):
    """Runs `num_workers` processes with `envs_per_worker` envs each. See docs/performance.md.

    `env` is a Gymnasium id, an import path or a factory. A factory that takes `num_envs` returns a Gymnasium vector
    env or a VecEnv of that size.
    """

    def __init__(self, env: EnvSource, num_workers: int, envs_per_worker: int) -> None:
        self._pool = WorkerPool(env, num_workers, envs_per_worker, open_same_step, numbered, renumbered)
        self.processes = self._pool.workers.processes
        found = self._pool.description
        self._pool.allocate(all_leaves(found.observation_space))
        super().__init__(self._pool.size, found.observation_space, found.action_space)
        self.metadata = {**found.metadata, **self.metadata}
        self.metadata.pop("autoreset_mode", None)  # the hosted env's, which is not what SB3 sees

    def reset(self) -> VecEnvObs:
        # These underscored members are how VecEnv hands `seed` and `set_options` to its subclasses.
        given = self._pool.reset(self._seeds, [options or None for options in self._options])
        self.reset_infos = [given.get(env, {}) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._pool.observations()

    def step_async(self, actions: np.ndarray) -> None:
        self._pool.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        given, arrays = self._pool.recv(), self._pool.arrays
        # Each env gets a dict of its own, since wrappers write to them. Copying is the quickest way to make one.
        infos: list[Info] = list(map(dict.copy, [{"TimeLimit.truncated": False}] * self.num_envs))
        for env, info in given.items():
            infos[env].update(info)
        dones = arrays.ended()
        ended = np.flatnonzero(dones)
        for env, terminated in zip(ended.tolist(), arrays.terminated[ended].tolist(), strict=True):
            if "final_info" in infos[env]:
                infos[env], self.reset_infos[env] = _step_and_reset_infos(infos[env])
            infos[env]["TimeLimit.truncated"] = not terminated
        for env, final in self._pool.final_observations():
            infos[env]["terminal_observation"] = final
        return self._pool.observations(), arrays.rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self._pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._pool.ask("render", None)

    def has_attr(self, attr_name: str) -> bool:
        return all(self._pool.ask("has_attr", None, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        envs = self._envs(indices)
        if attr_name == "render_mode":  # asked by the constructor, and not every hosted VecEnv can answer
            return [self._pool.description.render_mode] * len(envs)
        return self._pool.ask("get_attr", envs, attr_name)

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        envs = self._envs(indices)
        self._pool.ask("set_attr", envs, attr_name, each=[value] * len(envs))

    def env_method(
        self, method_name: str, *method_args: object, indices: Indices = None, **method_kwargs: object
    ) -> list[Any]:
        return self._pool.ask("call", self._envs(indices), method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: Indices = None) -> list[bool]:
        return self._pool.ask("is_wrapped", self._envs(indices), wrapper_class)

    def _envs(self, indices: Indices) -> list[int]:
        if isinstance(indices, int | np.integer):
            return [int(indices)]
        return list(range(self.num_envs) if indices is None else indices)


def _step_and_reset_infos(info: Info) -> tuple[Info, Info]:
    """Splits the info of an env that ended. Gymnasium puts the reset's on top, and SB3 the step's."""
    step = dict(info.pop("final_info") or {})
    del info["TimeLimit.truncated"]
    if "episode" in info:  # where a vector wrapper records the episode that ended
        step["episode"] = info.pop("episode")
    return step, info
