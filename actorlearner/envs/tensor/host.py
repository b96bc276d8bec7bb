"""Shows a tensor env as an ordinary vector env, to what reads every step anyway: `check` and evaluations."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from actorlearner.config.schema import EnvConfig
from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs.adapters.step_arrays import all_leaves
from actorlearner.envs.tensor.batch import moved
from actorlearner.envs.tensor.checks import NO_TENSOR
from actorlearner.envs.tensor.interfaces import FINAL_KEYS, Info, adapted, require_factory
from actorlearner.errors import EnvFault


def on_host(config: EnvConfig) -> EnvConfig:
    """Returns the config with an ordinary vector env in place of a tensor env, if it has one."""
    if config.env_backend != "tensor":
        return config
    require_factory(config)
    return replace(config, env_backend="native", wrappers=(*config.wrappers, HostView))  # type: ignore[arg-type]


class HostView:
    """Gives NumPy arrays, and the observation before a time limit where the env gives no final one."""

    autoreset_mode = "SameStep"

    def __init__(self, env: Any) -> None:
        self.env = adapted(env)
        self.unwrapped = self.env.unwrapped
        self.metadata = self.env.metadata
        self.single_observation_space = self.env.single_observation_space
        self.single_action_space = self.env.single_action_space
        self.render_mode = getattr(self.unwrapped, "render_mode", "rgb_array")
        self.close = self.env.close

    def reset(self, *, seed: int | None = None) -> tuple[object, Info]:
        obs, info = self.env.reset(seed=seed)
        leaf = all_leaves(self.single_observation_space)[0]
        if not isinstance(first := leaf.pick(obs), Tensor):
            raise EnvFault(NO_TENSOR.format(leaf.name, type(first).__name__))
        self._device = first.device
        self._obs = _copied(obs)
        return self._obs, _copied(info)

    def step(self, actions: Any) -> tuple[Any, ...]:
        obs, *outcomes, info = map(_copied, self.env.step(moved(actions, self._device)))
        before, self._obs = self._obs, obs
        key = next((key for key in FINAL_KEYS if info.get(key) is not None), "")
        return obs, *(np.ravel(each) for each in outcomes), info | {"final_obs": info.get(key, before)}

    def render(self) -> object:
        """Returns a frame for each env, as a vector env does."""
        frames = _copied(getattr(self.unwrapped, "render", lambda: None)())
        return [frames] if isinstance(frames, np.ndarray) and frames.ndim < 4 else frames


def _copied(value: Any) -> Any:
    """Returns nested tensors as arrays of their own, since the env may reuse its buffers."""
    if isinstance(value, Tensor):
        return as_array(value).copy()
    if hasattr(value, "items"):
        return {key: _copied(part) for key, part in value.items()}
    return tuple(map(_copied, value)) if isinstance(value, tuple) else value
