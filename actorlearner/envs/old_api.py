"""Presents envs that were written for the Gym API of before 0.26 as Gymnasium envs."""

import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from actorlearner.config import imports
from actorlearner.envs.adapters.adapter import layers
from actorlearner.envs.adapters.infos import Info
from actorlearner.errors import EnvFault


def modernised(env: object) -> object:
    """Returns the env with an `OldApiEnv` around its old part, which lies under any wrappers of Gymnasium's own."""
    stack = layers(env)
    depth = next((i for i, layer in enumerate(stack) if not type(layer).__module__.startswith("gymnasium.")), 0)
    is_env = all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space"))
    if not is_env or (hasattr(env, "num_envs") and not isinstance(env, gym.Env)):
        return env
    if isinstance(env, gym.Env) and all(map(_takes_seed, stack)):
        return env
    if not depth:
        return OldApiEnv(env)
    stack[depth - 1].env = OldApiEnv(stack[depth])
    return env


def reset_result(result: object, space: gym.Space) -> tuple[object, Info]:
    """Returns the observation and the info, from a reset that gives both or only the observation."""
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        second = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        if not (isinstance(second, spaces.Dict) and second.keys() == result[1].keys()):
            return result[0], dict(result[1])
    if result is None or (isinstance(result, tuple) and len(result) == 2 and result[1] is None):
        raise EnvFault("reset must return (observation, info).")
    return result, {}


def step_result(result: object) -> tuple[Any, ...]:
    """Returns the five values of a step, from a step that gives five or four."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5) or not isinstance(result[-1], Mapping):
        raise EnvFault("step must return (observation, reward, terminated, truncated, info).")
    if len(result) == 5:
        return tuple(result)
    observation, reward, done, info = result
    if info.get("TimeLimit.truncated"):
        return observation, reward, False, done, info
    return observation, reward, done, False, info


def note_old_step(error: Exception) -> None:
    """Adds the likely cause to a ValueError that arose where a wrapper of Gymnasium's unpacks a step."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_wrapper = isinstance(frame.f_locals.get("self"), gym.Wrapper) and frame.f_code.co_name == "step"
    if isinstance(error, ValueError) and is_wrapper:
        error.add_note(
            "A Gymnasium wrapper needs five values from the step beneath it. If that gives four, as in the old Gym "
            "API, make it return (observation, reward, terminated, truncated, info)."
        )


class OldApiEnv(gym.Env):
    """Adapts an env whose reset takes no seed, or that is built on the `gym` package. Other attributes are its own."""

    def __init__(self, env: Any) -> None:
        self.old_env = env
        self.observation_space = _converted(env.observation_space)
        self.action_space = _converted(env.action_space)
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {"render_modes": metadata.get("render.modes", []), **metadata}
        self.render_mode = getattr(env, "render_mode", None)
        self._takes_seed = all(map(_takes_seed, layers(env)))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "old_env":
            raise AttributeError(name)
        return getattr(self.old_env, "get_wrapper_attr", lambda name: getattr(self.old_env, name))(name)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[object, Info]:
        arguments = {"seed": seed, "options": options} if self._takes_seed else {}
        if seed is not None and not self._takes_seed:
            if isinstance(self.old_env, gym.Env):
                self.old_env.np_random = gym.utils.seeding.np_random(seed)[0]
            if callable(seed_method := getattr(self, "seed", None)):
                seed_method(seed)
        result = self.old_env.reset(**{name: value for name, value in arguments.items() if value is not None})
        return reset_result(result, self.observation_space)

    def step(self, action: object) -> tuple[Any, ...]:
        return step_result(self.old_env.step(action))

    def render(self) -> Any:
        takes_mode = self.render_mode and "mode" in imports.parameters(self.old_env.render)
        return self.old_env.render(mode=self.render_mode) if takes_mode else self.old_env.render()

    def close(self) -> None:
        if hasattr(self.old_env, "close"):
            self.old_env.close()

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        owner = next((layer for layer in layers(self.old_env) if hasattr(layer, name)), self.old_env if force else None)
        if owner is not None:
            setattr(owner, name, value)
        return owner is not None


def _takes_seed(env: gym.Env) -> bool:
    named = imports.parameters(env.reset)
    return "seed" in named or any(each.kind is each.VAR_KEYWORD for each in named.values())


def _converted(space: Any) -> gym.Space:
    """Returns Gymnasium's form of a space of the `gym` package, which is known by the name of its class."""
    match None if isinstance(space, gym.Space) else type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(_converted, space.spaces))
        case "Dict":
            return spaces.Dict([(key, _converted(part)) for key, part in space.spaces.items()])
    return space
