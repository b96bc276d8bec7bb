"""Makes a Gymnasium env of a simulator that owns its loop. It runs as a coroutine, on the thread that steps the env."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
from greenlet import GreenletExit, getcurrent, greenlet

from actorlearner.config import imports
from actorlearner.data.rollout import DURATION
from actorlearner.errors import EnvFault, UsageError

_MOST_TRIES = 100  # to find an episode that has a decision, or to unwind one
Step = tuple[Any, float, bool, bool, dict[str, Any]]


def from_loop(simulate: Callable[..., object], observation_space: gym.Space, action_space: gym.Space) -> "LoopEnv":
    """Returns the env of `simulate(decide, seed)`, which runs one episode and calls `decide` for each action.

    `decide(observation, reward, *, duration=1, terminated=False, truncated=False, info=None)` is given the reward and
    the time since the last decision. A last call with `terminated` or `truncated` ends the episode. If `simulate` has a
    parameter `options`, it gets those of `reset`.
    """
    if not callable(simulate) or not all(isinstance(each, gym.Space) for each in (observation_space, action_space)):
        raise UsageError("from_loop takes a function simulate(decide, seed), and then two Gymnasium spaces.")
    return LoopEnv(simulate, observation_space, action_space)


class LoopEnv(gym.Env):
    duration_key = DURATION

    def __init__(self, simulate: Callable[..., object], observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self._simulate = simulate
        self.__qualname__ = getattr(simulate, "__qualname__", "simulator")  # by which runs and messages name it
        self._episode: greenlet | None = None
        self._last: Step | None = None  # of the episode, once it has ended or is being unwound

    def __call__(self, **keywords: object) -> "LoopEnv":
        """Makes another such env, so that this one can be given as `env=`. The simulator gets the keywords."""
        return LoopEnv(partial(self._simulate, **keywords), self.observation_space, self.action_space)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_episode": None, "_last": None}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.close()
        super().reset(seed=seed)
        takes_options = "options" in imports.parameters(self._simulate)
        if options and not takes_options:
            raise UsageError("reset was given options. For the simulator to get them, give it a parameter `options`.")
        for _ in range(_MOST_TRIES):
            seed = int(self.np_random.integers(2**31)) if seed is None else seed
            self._last = None
            self._episode = greenlet(partial(self._run, seed, {"options": options or {}} if takes_options else {}))
            observation, _, terminated, truncated, info = self._episode.switch()
            if not (terminated or truncated):
                return observation, info
            seed = None  # there was nothing to decide, as on a day without orders
        raise EnvFault(f"the simulator has ended {_MOST_TRIES} episodes in a row before their first decision.")

    def step(self, action: object) -> Step:
        if not self._episode:  # a greenlet is true from its start to its end
            raise gym.error.ResetNeeded("no episode is under way. Call reset first.")
        self._episode.parent = getcurrent()
        return self._episode.switch(action)

    def close(self) -> None:
        """Unwinds an episode that is under way, so that the simulator's `finally` blocks run."""
        episode, self._episode = self._episode, None
        if episode:
            self._last = None, 0.0, False, True, {}
            episode.parent = getcurrent()
            episode.throw(GreenletExit)

    def _run(self, seed: int, keywords: Mapping[str, object]) -> Step:
        self._refusals = 0
        with suppress(GreenletExit):
            self._simulate(self._decide, seed, **keywords)
        if self._last is None:
            raise EnvFault(
                "the simulator has returned in mid-episode. End it with decide(observation, reward, terminated=True), "
                "or with truncated=True if only its time is up."
            )
        return self._last

    def _decide(
        self,
        observation: object,
        reward: float = 0.0,
        *,
        duration: float = 1.0,
        terminated: bool = False,
        truncated: bool = False,
        info: Mapping[str, object] | None = None,
    ) -> object:
        if self._last is not None:
            self._refusals += 1
            if self._refusals > _MOST_TRIES:  # it is left where it is, since nothing that is raised would get out
                fault = EnvFault("the simulator goes on after its episode has ended. Do not catch BaseException in it.")
                getcurrent().parent.throw(fault)  # type: ignore[union-attr]
            raise GreenletExit
        step = observation, reward, terminated, truncated, {**(info or {}), DURATION: duration}
        if terminated or truncated:  # the simulator runs on to its end, and may change what it has given
            self._last = deepcopy(step)
            return None
        if (episode := getcurrent()) is not self._episode:
            raise EnvFault("decide was called from another thread or greenlet than that of simulate itself.")
        return episode.parent.switch(step)  # type: ignore[union-attr]
