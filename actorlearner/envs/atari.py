"""Makes Atari envs with the standard preprocessing: frame skip 4, 84x84 grey, 4 frames, whole games, raw rewards."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from actorlearner import imports
from actorlearner.errors import UsageError

FRAMES = 4


def is_atari(env: Any) -> bool:
    return isinstance(env, str) and env.rpartition(":")[2].startswith("ALE/")


def vector(name: str, num_envs: int, sticky_actions: float, threads: int, kwargs: Mapping[str, Any]) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    settings = {
        "repeat_action_probability": sticky_actions,
        # ALE reports no raw reward beside a clipped one, and its episodic life restarts the whole game.
        "reward_clipping": False,
        "episodic_life": False,
        "num_threads": threads,
        "autoreset_mode": gym.vector.AutoresetMode.SAME_STEP,
        **kwargs,
    }
    try:
        return AtariVectorEnv(gym.spec(name).kwargs["game"], num_envs, **settings)
    except TypeError as error:
        raise UsageError(f"env {name}: {error}. See --env-kwargs.") from None


def vector_takes(kwargs: Mapping[str, Any]) -> bool:
    from ale_py.vector_env import AtariVectorEnv

    return kwargs.keys() <= imports.parameters(AtariVectorEnv).keys()


class _Fire(gym.Wrapper):
    """Starts the games that wait for FIRE, as ALE's vector env does."""

    def reset(self, **settings: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**settings)
        if "FIRE" in (meanings := self.get_wrapper_attr("get_action_meanings")()):
            observation, _, _, _, info = self.env.step(meanings.index("FIRE"))
        return observation, info


def one(name: str, sticky_actions: float, kwargs: Mapping[str, Any]) -> gym.Env:
    settings: dict[str, Any] = {"repeat_action_probability": sticky_actions, **kwargs}
    if settings.get("obs_type") == "ram":
        return _Fire(gym.make(name, **settings))
    skip, frames = settings.pop("frameskip", 4), settings.pop("stack_num", FRAMES)
    try:
        env = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1, **settings), frame_skip=skip)
    except TypeError as error:
        raise UsageError(
            f"env {name}, stepped singly: {str(error).split(' was raised')[0]}. See --env-kwargs."
        ) from None
    return gym.wrappers.FrameStackObservation(_Fire(env), frames, padding_type="zero")
