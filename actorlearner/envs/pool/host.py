"""What a worker asks of the envs that it hosts, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from actorlearner.envs.pool.columns import leaves
from actorlearner.envs.pool.infos import Infos
from actorlearner.envs.pool.table import Table
from actorlearner.errors import UsageError

Seeds = list[int | None]
Options = list[dict[str, Any] | None]


class NoSuchAttribute(AttributeError):
    """An env lacks what was asked for by name. Any other AttributeError is a fault in the env."""


@dataclass(frozen=True)
class Description:
    observation_space: Space
    action_space: Space
    autoreset_mode: AutoresetMode
    metadata: dict[str, Any]
    render_mode: str | None

    def require_same_spaces(self, other: Any, env: int) -> None:
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(self, name), getattr(other, name)
            # A user's own kind of space may not define equality.
            if ours != theirs and not any(leaf.dtype.hasobject for leaf in leaves(ours)):
                raise UsageError(
                    f"env {env} has the {name} {theirs}, but another has {ours}. Give all the same spaces."
                )


class Host(ABC):
    """Steps envs from and into a table. `rows` count from the host's first env.

    In SAME_STEP mode an ended env's info is that of its reset, with the step's under "final_info".
    """

    description: Description

    @abstractmethod
    def reset(self, table: Table, seeds: Seeds, options: Options, mask: np.ndarray | None) -> Infos: ...

    @abstractmethod
    def step(self, table: Table) -> Infos: ...

    @abstractmethod
    def get_attr(self, rows: list[int], name: str) -> list[Any]: ...

    @abstractmethod
    def set_attr(self, rows: list[int], name: str, values: list[Any]) -> None: ...

    @abstractmethod
    def call(self, rows: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The results of a method, or the values of an attribute that cannot be called."""

    @abstractmethod
    def is_wrapped(self, rows: list[int], wrapper: type) -> list[bool]: ...

    def has_attr(self, rows: list[int], name: str) -> list[bool]:
        try:
            self.get_attr(rows, name)
        except AttributeError:
            return [False] * len(rows)
        return [True] * len(rows)

    def render(self, rows: list[int]) -> list[Any]:
        return self.call(rows, "render", (), {})


# Each env's `close`, noted as soon as the env is made, so that a failed start closes what there is.
Closers = list[Callable[[], Any]]


def layers(env: Any, inner: str = "env") -> list[Any]:
    """An env's wrappers from the outside in, and the env."""
    found = [env]
    while getattr(env, "unwrapped", env) is not env and hasattr(env, inner):
        found.append(env := getattr(env, inner))
    return found
