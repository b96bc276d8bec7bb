"""Gives both kinds of tensor env one interface: a Gymnasium vector env's, with same-step autoreset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from torch import Tensor

from actorlearner.config.schema import EnvConfig
from actorlearner.data.spaces import Spaces
from actorlearner.envs.backends import maker_for
from actorlearner.errors import EnvFault, UsageError

Info = Mapping[str, Any]
# The names of the final observation in an info: Gymnasium's, and its older one, which ManiSkill has.
FINAL_KEYS = ("final_obs", "final_observation")


def require_factory(config: EnvConfig) -> None:
    maker = maker_for(config)
    if not (maker.is_vectorised() and maker.takes("num_envs", False)):
        raise UsageError(
            f"--env-backend tensor needs a factory that takes `num_envs` and `device`, and env {maker.name} is none. "
            "Write make(num_envs, device), and give --env module:make."
        )


def privileged_keys(known: Spaces) -> tuple[str, ...]:
    """Returns what --critic-only is by default: the entry `critic`, if the observation has another beside it."""
    tops = {leaf.path[:1] for leaf in known.leaves}
    return ("critic",) if tops > {("critic",)} else ()


def adapted(env: Any) -> "TensorEnv":
    """Returns the adapter for what a factory has made."""
    return RslRlEnv(env) if hasattr(env, "get_observations") and hasattr(env, "num_actions") else TensorEnv(env)


class TensorEnv:
    """Holds an env that has the interface already, and refuses one that only seems to."""

    autoreset_mode = "SameStep"

    def __init__(self, env: Any) -> None:
        self.env = env
        self.single_observation_space, self.single_action_space = self._spaces()
        self.metadata = getattr(self.unwrapped, "metadata", {})

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None) -> tuple[object, Info]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise EnvFault("a tensor env's reset must return (observations, info).")
        return result

    def step(self, actions: object) -> tuple[object, object, object, object, Info]:
        if len(result := self.env.step(actions)) != 5:
            raise EnvFault(
                f"a tensor env's step must return (observations, rewards, terminated, truncated, info), not "
                f"{len(result)} values. An rsl_rl VecEnv is known by its get_observations and num_actions."
            )
        return result

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    def _spaces(self) -> tuple[Space, Space]:
        env = self.env
        found: Any = getattr(env, "single_observation_space", None), getattr(env, "single_action_space", None)
        if not all(isinstance(space, Space) for space in found):
            raise UsageError(
                f"the tensor env {type(env).__name__} needs Gymnasium spaces as its single_observation_space and "
                "single_action_space. Return an mjlab or Isaac Lab env inside its RslRlVecEnvWrapper."
            )
        metadata = getattr(env, "metadata", {})
        own = {} if metadata is VectorEnv.metadata else metadata  # ALE writes its mode into the one that all inherit
        mode = getattr(env, "autoreset_mode", None) or own.get("autoreset_mode", self.autoreset_mode)
        if str(getattr(mode, "value", mode)).replace("_", "").lower() != self.autoreset_mode.lower():
            raise UsageError(
                f"a tensor env must reset in the same step as an episode ends, and this one declares {mode}. "
                "Make it SAME_STEP, or drop --env-backend tensor."
            )
        return found


class RslRlEnv(TensorEnv):
    """Adapts a VecEnv of rsl_rl 2 or later. Its spaces are read off its observations, and have no bounds."""

    def reset(self, *, seed: int | None = None) -> tuple[object, Info]:
        """Seeds and resets the env as far as it can be, since a VecEnv need have neither method."""
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if hasattr(self.env, "reset"):
            self.env.reset()
        return self._observations(), {}

    def step(self, actions: object) -> tuple[object, object, object, object, Info]:
        if len(result := self.env.step(actions)) != 4:
            raise EnvFault(f"a VecEnv's step must return (observations, rewards, dones, extras), not {len(result)}.")
        obs, rewards, dones, extras = result
        ended = dones.flatten().bool()
        # Some envs leave old time-outs standing in their extras until the next reset.
        truncated = ended & extras["time_outs"].flatten().bool() if "time_outs" in extras else torch.zeros_like(ended)
        info = {str(key).lstrip("/"): value for key, value in extras.get("episode", extras.get("log", {})).items()}
        info |= {key: extras[key] for key in FINAL_KEYS if key in extras}
        return _groups(obs, extras), rewards, ended ^ truncated, truncated, info

    def _observations(self) -> dict[str, object]:
        found = self.env.get_observations()
        return _groups(*found) if isinstance(found, tuple) else _groups(found, {})

    def _spaces(self) -> tuple[Space, Space]:
        return _space_of(self._observations()), spaces.Box(-np.inf, np.inf, (int(self.env.num_actions),))


def _groups(obs: Any, extras: Info) -> dict[str, Any]:
    """Returns the observation's groups by name. Before version 3, all but the policy's were in the extras."""
    return {**extras.get("observations", {}), "policy": obs} if isinstance(obs, Tensor) else dict(obs.items())


def _space_of(batch: object) -> Space:
    if not isinstance(batch, Tensor):
        if not hasattr(batch, "items"):
            raise EnvFault(f"a VecEnv's observations must be tensors, not {type(batch).__name__}.")
        return spaces.Dict({key: _space_of(part) for key, part in batch.items()})
    shape = tuple(batch.shape[1:])
    return spaces.Box(0, 255, shape, np.uint8) if batch.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)
