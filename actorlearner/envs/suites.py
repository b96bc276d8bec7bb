"""Makes the envs of those suites that need more than `gym.make`, and chooses the maker by an env's id."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from actorlearner.config import imports, keywords
from actorlearner.envs.make import EnvMaker
from actorlearner.errors import UsageError, suggestion

_FRAME_SKIP = 4


def maker_of(env: Any, *settings: Any) -> EnvMaker:
    """Returns the maker that suits `env`. `settings` are the other fields of `EnvMaker`."""
    namespace = env.rpartition(":")[2].rpartition("/")[0] if isinstance(env, str) else ""
    return {"ALE": AtariMaker, "MinAtar": MinAtarMaker}.get(namespace, EnvMaker)(env, *settings)


class AtariMaker(EnvMaker):
    """Applies the standard preprocessing: frame skip 4, 84x84 grey, 4 frames, whole games and raw rewards."""

    @property
    def stacked_frames(self) -> int:
        return self.kwargs.get("stack_num", 4)

    @property
    def steps_in_own_threads(self) -> bool:
        return self.is_vectorised()

    def envpool_arguments(self) -> tuple[str, dict[str, object]]:
        return str(self.env).removeprefix("ALE/"), self._settings()

    def steps_per_second(self, metadata: Mapping[str, float]) -> float:
        return 60 / self.kwargs.get("frameskip", _FRAME_SKIP)

    def _settings(self) -> dict[str, object]:
        return {"repeat_action_probability": self.sticky_actions, **self.kwargs}

    def _register(self) -> None:
        imports.require_extra("atari", f"env {self.name}", "ale_py")
        import ale_py  # noqa: F401

    def _one_by_id(self, name: str) -> gym.Env:
        settings = keywords.for_call(self.factory(), self._settings())
        if settings.get("obs_type") == "ram":
            return _Fire(self._registered(gym.make, name, settings))
        skip = settings.pop("frameskip", _FRAME_SKIP)
        settings.pop("stack_num", None)
        env = gym.wrappers.AtariPreprocessing(self._registered(gym.make, name, settings, frameskip=1), frame_skip=skip)
        return gym.wrappers.FrameStackObservation(_Fire(env), self.stacked_frames, padding_type="zero")

    def _vector_by_id(self, name: str, num_envs: int) -> gym.vector.VectorEnv:
        from ale_py.vector_env import AtariVectorEnv

        settings = {
            # ALE reports no raw reward beside a clipped one, and its episodic life restarts the whole game.
            "reward_clipping": False,
            "episodic_life": False,
            "num_threads": self.threads,
            "autoreset_mode": gym.vector.AutoresetMode.SAME_STEP,
            **self._settings(),
        }
        try:
            return AtariVectorEnv(
                gym.spec(name).kwargs["game"], num_envs, **keywords.for_call(AtariVectorEnv, settings)
            )
        except TypeError as error:
            raise UsageError(f"env {name}: {error}. See --env-kwargs.") from None

    def _vector_takes_kwargs(self, name: str) -> bool:
        from ale_py.vector_env import AtariVectorEnv

        return self.kwargs.keys() <= imports.parameters(AtariVectorEnv).keys()


class _Fire(gym.Wrapper):
    """Starts the games that wait for FIRE, as ALE's vector env does."""

    def reset(self, **settings: Any) -> tuple[object, dict[str, object]]:
        observation, info = self.env.reset(**settings)
        if "FIRE" in (meanings := self.get_wrapper_attr("get_action_meanings")()):
            observation, _, _, _, info = self.env.step(meanings.index("FIRE"))
        return observation, info


class MinAtarMaker(EnvMaker):
    def _register(self) -> None:
        if "MinAtar/Breakout-v1" not in gym.registry:
            imports.require_extra("minatar", f"env {self.name}", "minatar")
            import minatar.gym

            minatar.gym.register_envs()


class EnvPool:
    """Presents EnvPool's compiled envs as a Gymnasium vector env."""

    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, maker: EnvMaker, num_envs: int, seed: int) -> None:
        imports.require_extra("envpool", "--env-backend envpool", "envpool")
        import envpool

        name, kwargs = maker.envpool_arguments()
        if name not in (known := envpool.list_all_envs()):
            raise UsageError(f"EnvPool has no env {name!r}.{suggestion(name, known)} Other back ends take any env.")
        if maker.wrappers:
            raise UsageError("EnvPool's envs take no --wrappers: use --transforms, or --env-backend sync.")
        settings = {"num_envs": num_envs, "num_threads": maker.threads, "seed": seed, **kwargs}
        try:
            self._pool = envpool.make_gymnasium(name, **settings)
        except TypeError as error:
            raise UsageError(f"EnvPool's {name}: {error}. See --env-kwargs.") from None
        self.observation_space = self._pool.observation_space
        self.action_space = self._pool.action_space

    def reset(self, seed: int) -> object:
        return self._pool.reset()  # it takes its seed when it is made

    def send(self, actions: object) -> None:
        self._pool.send(actions)

    def recv(self) -> object:
        return self._pool.recv()

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        raise UsageError(f"EnvPool's envs are compiled, so {name!r} cannot be set. Use --env-backend sync.")

    def close(self) -> None:
        self._pool.close()
