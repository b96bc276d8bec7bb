"""Presents EnvPool's compiled envs as a Gymnasium vector env."""

from gymnasium.vector import AutoresetMode

from actorlearner.config import imports
from actorlearner.envs.make import EnvMaker
from actorlearner.errors import UsageError, suggestion


class EnvPool:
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
