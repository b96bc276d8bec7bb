"""Finds how to store the Gymnasium spaces whose values vary in size. Each has a file here, which imports no torch."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from gymnasium import Space

if TYPE_CHECKING:
    from actorlearner.data.spaces.description import Path
    from actorlearner.data.spaces.observations import Leaf


class Storage(Protocol):
    """Lists what a file here defines."""

    SPACE: type[Space]

    def leaves(self, space: Space, path: "Path", max_entities: int) -> tuple[list["Leaf"], list[str]]:
        """Returns the arrays of fixed shape that hold a value, and the names of the parts that are left out."""

    def describe(self, space: Space) -> dict[str, object]:
        """Returns the space as plain data."""

    def rebuild(self, data: Mapping[str, Any]) -> Space:
        """Undoes `describe`."""


@cache
def by_name() -> dict[str, Storage]:
    """Returns each file by the name of its space's class."""
    files = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {file.SPACE.__name__: file for file in files}


def of(space: Space) -> Storage | None:
    return next((each for each in by_name().values() if isinstance(space, each.SPACE)), None)
