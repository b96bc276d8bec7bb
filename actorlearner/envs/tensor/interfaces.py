"""Gives both kinds of tensor env one interface: a Gymnasium vector env's, with same-step autoreset."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from actorlearner.config.schema import EnvConfig
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import key_of
from actorlearner.envs.adapters.step_arrays import all_leaves
from actorlearner.envs.adapters.vector import mode_named
from actorlearner.envs.backends import maker_for
from actorlearner.errors import EnvFault, UsageError

Info = Mapping[str, Any]
# The names of the final observation in an info: Gymnasium's, and its older one, which ManiSkill has.
FINAL_KEYS = ("final_obs", "final_observation")
NO_TENSOR = "{} is a {}, but a tensor env gives torch tensors. For an env in NumPy, drop --env-backend tensor."
_ACTORS_GROUPS = ("actor", "policy")
_CRITICS_WORDS = {"critic", "privileged"}


class Groups(spaces.Dict):
    """Marks the observation of a VecEnv."""


def require_factory(config: EnvConfig) -> None:
    maker = maker_for(config)
    if not (maker.is_vectorised() and maker.takes("num_envs", False)):
        raise UsageError(
            f"--env-backend tensor needs a factory that takes `num_envs` and `device`, and env {maker.name} is none. "
            "Write make(num_envs, device), and give --env module:make."
        )


def privileged_keys(known: Spaces, is_tensor: bool) -> tuple[str, ...]:
    """Returns what --critic-only is by default: the keys that are named so, or all of a tensor env's but the actor's.

    A simulator's groups may have any names, and only its trainer's config says who sees which. So a VecEnv is refused
    if none of its groups is named for the actor.
    """
    tops = list(dict.fromkeys(str(leaf.path[0]) for leaf in known.leaves if leaf.path))
    own = next((name for name in _ACTORS_GROUPS if name in tops and is_tensor), None)
    if not own and len(tops) > 1 and isinstance(known.observation_space, Groups):
        raise UsageError(
            f"the env has the observation groups {', '.join(tops)}, and none is named actor or policy. List those "
            "that the actor must not see in --critic-only, or give that with no value if it may see them all."
        )
    others = [name for name in tops if own and name != own]
    keys = list(dict.fromkeys(key_of(leaf.path) for leaf in known.leaves if key_of(leaf.path[:1]) not in others))
    named = [key for key in keys if _CRITICS_WORDS & set(re.findall("[a-z]+", key.lower()))]
    return (*others, *(named if named != keys else ()))


def final_key(info: Info) -> str:
    """Returns the key under which an info has final observations, or "" if it has none."""
    return next((key for key in FINAL_KEYS if info.get(key) is not None), "")


def lacks_a_group(final: object, space: Space, used: Collection[object] | None = None) -> bool:
    """Says whether a VecEnv's final observation lacks a group, as it may those that its own trainer does not use."""
    return isinstance(space, Groups) and hasattr(final, "keys") and not set(used or space) <= set(final.keys())


def adapted(env: Any) -> "TensorEnv":
    """Returns the adapter for what a factory has made."""
    return RslRlEnv(env) if hasattr(env, "get_observations") and hasattr(env, "num_actions") else TensorEnv(env)


class TensorEnv:
    """Holds an env that has the interface already, and refuses one that only seems to."""

    autoreset_mode = AutoresetMode.SAME_STEP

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
        if mode_named(mode) is not self.autoreset_mode:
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
        return Groups({key: _space_of(part) for key, part in batch.items()})
    shape = tuple(batch.shape[1:])
    return spaces.Box(0, 255, shape, np.uint8) if batch.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)


def on_host(config: EnvConfig) -> EnvConfig:
    """Returns the config with an ordinary vector env in place of a tensor env, if it has one."""
    if config.env_backend != "tensor":
        return config
    require_factory(config)
    return replace(config, env_backend="native", wrappers=(*config.wrappers, HostView))  # type: ignore[arg-type]


class HostView:
    """Shows a tensor env as an ordinary vector env, to what reads every step anyway: `check` and evaluations.

    It gives NumPy arrays, and the observation before a time limit where the env gives no final one.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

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
        final = info.get(final_key(info), before)
        final = before if lacks_a_group(final, self.single_observation_space) else final
        return obs, *(np.ravel(each) for each in outcomes), info | {"final_obs": final}

    def render(self) -> object:
        """Returns a frame for each env, as a vector env does."""
        frames = _copied(getattr(self.unwrapped, "render", lambda: None)())
        return [frames] if isinstance(frames, np.ndarray) and frames.ndim < 4 else frames


def moved(nested: object, device: torch.device) -> object:
    """Returns nested arrays or tensors as tensors on a device."""
    if isinstance(nested, dict):
        return {key: moved(part, device) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple(moved(part, device) for part in nested)
    return torch.as_tensor(nested, device=device)


def _copied(value: Any) -> Any:
    """Returns nested tensors as arrays of their own, since the env may reuse its buffers."""
    if isinstance(value, Tensor):
        return as_array(value).copy()
    if hasattr(value, "items"):
        return {key: _copied(part) for key, part in value.items()}
    return tuple(map(_copied, value)) if isinstance(value, tuple) else value
