"""Takes an env id that the user's script has registered itself along to child processes."""

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


class Registration:
    """Registers the id in the process that unpickles it."""

    def __init__(self, env: object) -> None:
        # Any process finds the others by their names.
        own = isinstance(env, str) and ":" not in env and not env.startswith(("ALE/", "MinAtar/"))
        self._spec = gym.registry.get(str(env)) if own else None

    def __setstate__(self, state: dict[str, EnvSpec | None]) -> None:
        self._spec = state["_spec"]
        if self._spec:
            gym.registry.setdefault(self._spec.id, self._spec)
