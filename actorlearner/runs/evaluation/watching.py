"""Plays episodes on one env that draws itself."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from actorlearner.config import imports
from actorlearner.config.schema import Config, EnvConfig
from actorlearner.envs.backends import maker_for
from actorlearner.envs.tensor.interfaces import on_host
from actorlearner.errors import UsageError
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.evaluation.scoring import TEST, Contest, evaluate
from actorlearner.runs.evaluation.screens import Screen


def watch(
    contest: Contest,
    config: Config,
    screens: Sequence[Screen],
    live: bool = False,
    seeds: int = TEST,
    on_progress: Callable[[], None] = lambda: None,
) -> Score:
    """Scores a policy and shows each frame. With `live`, an env that can only draw in its own window may do that."""
    camera = _Camera(on_host(config.env), screens, live, contest.is_game, config.game.tuple_agents)
    config = replace(config, env=camera.config, evaluation=replace(config.evaluation, eval_envs=1))
    # An env that draws with pygame would look for a display and a sound card, and complain on a server.
    drivers = () if camera.mode == "human" else ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER")
    with ExitStack() as stack:
        for name in set(drivers) - os.environ.keys():
            os.environ[name] = "dummy"
            stack.callback(os.environ.pop, name)
        return evaluate(contest, config, seeds, on_progress, camera.shoot)


class _Camera:
    def __init__(
        self, config: EnvConfig, screens: Sequence[Screen], live: bool, is_game: bool, tuple_agents: bool
    ) -> None:
        self._name = imports.name_of(config.env)
        self._screens = screens
        self._is_game = is_game
        self._watched = True
        self._size: tuple[int, int] | None = None
        maker = maker_for(config)
        one = maker.game if is_game and not tuple_agents else maker.one
        with closing(one() if maker.has_single_form() else maker.vector(1)) as env:
            metadata = getattr(env, "metadata", {})  # PettingZoo's classes have none of their own
            modes = metadata.get("render_modes") or ()
            self._rate = maker.steps_per_second(metadata)
        self.mode = "human" if live and "human" in modes and "rgb_array" not in modes else "rgb_array"
        asked = {"render_mode": self.mode} if maker.takes("render_mode", self.mode in modes) else {}
        self.config = replace(
            config,
            env_backend="sync" if maker.has_single_form() else "native",
            env_kwargs=config.env_kwargs | asked,
            wrappers=(*config.wrappers, self._mount),  # type: ignore[arg-type]
        )

    def _mount(self, env: Any) -> Any:
        self._env = env
        if getattr(env, "render_mode", None) != self.mode:  # a factory with no such argument
            inner = getattr(env, "unwrapped", env)
            for each in getattr(inner, "envs", [inner]):
                each.unwrapped.render_mode = self.mode
        return _LastFrame(env, self.shoot) if isinstance(env, gym.Env) and not self._is_game else env

    def shoot(self) -> bool:
        """Shows the present frame, and returns whether to go on."""
        if self.mode != "human" and self._watched:  # in that mode an env draws at each step by itself
            frame = self._frame()
            self._size = self._size or frame.size
            self._watched = all([show(frame.resize(self._size), self._rate) for show in self._screens])  # noqa: C419
        return self._watched

    def _frame(self) -> Image.Image:
        try:
            drawn = self._env.render()
        except NotImplementedError:
            drawn = None
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise UsageError(f"env {self._name} cannot draw: {error}. The `video` extra has pygame.") from None
        pixels = np.asarray(drawn if drawn is None or self._is_game or isinstance(self._env, gym.Env) else drawn[0])
        if pixels.dtype.kind not in "iuf" or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise UsageError(
                f'env {self._name} cannot draw. With render_mode="rgb_array", its render() must return an image '
                "of shape (height, width, 3)."
            )
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            pixels = pixels * 255
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


class _LastFrame(gym.Wrapper):
    """Draws an episode's last frame, before the env is reset in the same step."""

    def __init__(self, env: gym.Env, shoot: Callable[[], bool]) -> None:
        super().__init__(env)
        self._shoot = shoot

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if result[2] or result[3]:
            self._shoot()
        return result
