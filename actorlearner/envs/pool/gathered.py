"""Hosts Gymnasium's SyncVectorEnv or AsyncVectorEnv: a batch whose attributes live in the plain envs that it holds."""

from typing import Any

from gymnasium.vector import SyncVectorEnv

from actorlearner.envs.pool.host import NoSuchAttribute, layers
from actorlearner.envs.pool.native import Native


class Gathered(Native):
    def get_attr(self, rows: list[int], name: str) -> list[Any]:
        if not self._envs_have(name):
            return super().get_attr(rows, name)
        values = self.env.unwrapped.call("get_wrapper_attr", name)
        return [values[row] for row in rows]

    def set_attr(self, rows: list[int], name: str, values: list[Any]) -> None:
        if not self._envs_have(name) and any(hasattr(layer, name) for layer in layers(self.env)):
            return super().set_attr(rows, name, values)
        every = dict(zip(rows, values, strict=True))
        if others := [row for row in range(self.count) if row not in every]:
            if not self._envs_have(name):
                raise NoSuchAttribute(f"the env has no attribute {name!r}. Set it for every env first.")
            every.update(zip(others, self.get_attr(others, name), strict=True))
        self.env.unwrapped.set_attr(name, [every[row] for row in range(self.count)])

    def call(self, rows: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if not self._envs_have(name):
            return super().call(rows, name, args, kwargs)
        if isinstance(self.env.unwrapped, SyncVectorEnv):
            return [found(*args, **kwargs) if callable(found) else found for found in self.get_attr(rows, name)]
        results = self.env.unwrapped.call(name, *args, **kwargs)
        return [results[row] for row in rows]

    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]:
        envs = getattr(self.env.unwrapped, "envs", [None] * self.count)
        return [any(isinstance(layer, wrapper) for layer in layers(self.env) + layers(envs[row])) for row in rows]

    def _envs_have(self, name: str) -> bool:
        # Asked first, because an AsyncVectorEnv does not outlive an error.
        return all(self.env.unwrapped.call("has_wrapper_attr", name))
