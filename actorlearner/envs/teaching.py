"""Asks a teacher's function about the observations that envs have just given, wherever those envs are stepped."""

import math
import time
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import iterate

from actorlearner.config.schema import Config, EnvConfig
from actorlearner.data.rollout import ASKED, Rollout
from actorlearner.data.spaces.actions import Actions, Scales
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.adapter import Adapter
from actorlearner.envs.adapters.infos import per_env
from actorlearner.envs.scripts import Script
from actorlearner.errors import UsageError

GUIDED = 0.3  # the part of a run in which a teacher or demonstrations have a say
Advice = dict[str, np.ndarray]


def with_teacher(config: Config, scales: Scales) -> EnvConfig:
    """Returns the options of envs that give advice, in the `scales` of the policy's continuous actions."""
    wrapper = {"wrapper": taught, "teacher": config.guidance.teacher, "scales": scales}
    return replace(config.env, wrappers=(*config.env.wrappers, wrapper))  # type: ignore[arg-type]


def taught(env: object, teacher: object, scales: Scales) -> object:
    if isinstance(env, gym.Env):
        return _Taught(env, Script(teacher, "teacher"), scales)
    if isinstance(env, gym.vector.VectorEnv):
        return _TaughtBatch(env, Script(teacher, "teacher"), scales)
    raise UsageError(
        f"a function as --teacher needs a Gymnasium env, not a {type(env).__name__}. Record it for --demos."
    )


class Asking:
    """Asks the envs' teacher for advice, during the guided part of --steps or --max-seconds."""

    def __init__(self, config: Config, adapter: Adapter) -> None:
        self._adapter = adapter
        self._batches = GUIDED * config.run.steps / config.batch_steps
        self._seconds = GUIDED * (config.run.max_seconds or math.inf)
        self._start: float | None = None

    def advise(self, rollout: Rollout, t: int) -> None:
        """Writes what the teacher would do at the step that is about to be taken."""
        self._start = self._start or time.monotonic()
        if rollout.version >= self._batches or time.monotonic() - self._start > self._seconds:
            return
        for row, advice in enumerate(self._adapter.ask("call", None, "teachers_advice", (), {})):
            for kind, array in advice.items():
                rollout.advice[kind][t, row] = array[0]
        rollout.advice[ASKED][t] = True


class _Taught(gym.Wrapper):
    def __init__(self, env: gym.Env, script: Script, scales: Scales) -> None:
        super().__init__(env)
        self._script = script
        self._actions = Actions(env.action_space, scales)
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
    def __init__(self, env: gym.vector.VectorEnv, script: Script, scales: Scales) -> None:
        super().__init__(env)
        self._script = script
        self._actions = Actions(env.single_action_space, scales)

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
