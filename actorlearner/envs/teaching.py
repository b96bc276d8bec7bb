"""Asks a teacher's function about the observations that envs have just given, wherever those envs are stepped."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import iterate

from actorlearner.config.schema import Config, EnvConfig
from actorlearner.data.rollout import ASKED, Rollout
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.adapter import Adapter
from actorlearner.envs.adapters.infos import per_env
from actorlearner.envs.scripts import Script
from actorlearner.errors import UsageError

GUIDED = 0.3  # the part of a run in which a teacher or demonstrations have a say
Advice = dict[str, np.ndarray]


def with_teacher(config: Config) -> EnvConfig:
    wrapper = {"wrapper": taught, "teacher": config.guidance.teacher}
    return replace(config.env, wrappers=(*config.env.wrappers, wrapper))  # type: ignore[arg-type]


def taught(env: object, teacher: object) -> object:
    if isinstance(env, gym.Env):
        return _Taught(env, Script(teacher, "teacher"))
    if isinstance(env, gym.vector.VectorEnv):
        return _TaughtBatch(env, Script(teacher, "teacher"))
    raise UsageError(
        f"a function as --teacher needs a Gymnasium env, not a {type(env).__name__}. Record it for --demos."
    )


def advise(adapter: Adapter, rollout: Rollout, t: int) -> None:
    """Writes what the teacher would do at the step that is about to be taken."""
    for row, advice in enumerate(adapter.ask("call", None, "teachers_advice", (), {})):
        for kind, array in advice.items():
            rollout.advice[kind][t, row] = array[0]
    rollout.advice[ASKED][t] = True


class _Taught(gym.Wrapper):
    def __init__(self, env: gym.Env, script: Script) -> None:
        super().__init__(env)
        self._script = script
        self._actions = Actions(env.action_space)
        self._has_masks = env.has_wrapper_attr("action_masks")

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        self._seen = result[0], result[1]
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._seen = result[0], result[-1]
        return result

    def teachers_advice(self) -> Advice:
        observation, info = self._seen
        masks = {MASK: self._actions.flat_mask(self.get_wrapper_attr("action_masks")())} if self._has_masks else {}
        return self._script.flat(self._script(observation, info, **masks), self._actions)


class _TaughtBatch(gym.vector.VectorWrapper):
    def __init__(self, env: gym.vector.VectorEnv, script: Script) -> None:
        super().__init__(env)
        self._script = script
        self._actions = Actions(env.single_action_space)

    def reset(self, **arguments: Any) -> Any:
        self._observations, self._infos = self.env.reset(**arguments)
        return self._observations, self._infos

    def step(self, actions: Any) -> Any:
        self._observations, *_, self._infos = result = self.env.step(actions)
        return result

    def teachers_advice(self) -> list[Advice]:
        infos = per_env({key: x for key, x in self._infos.items() if "final_" not in str(key)}, self.num_envs)
        rows = zip(iterate(self.observation_space, self._observations), infos, strict=True)
        return [self._script.flat(self._script(observation, info), self._actions) for observation, info in rows]
