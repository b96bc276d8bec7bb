"""Finds how to store the Gymnasium spaces whose values vary in size. Each has a file here, which imports no torch."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gymnasium import Space

if TYPE_CHECKING:
    from actorlearner.data.spaces.description import Path
    from actorlearner.data.spaces.observations import Leaf


class Room(NamedTuple):
    """Says how far values that vary in size are padded."""

    entities: int
    edges: int


class Storage(Protocol):
    """Lists what a file here defines."""

    SPACE: type[Space]

    def leaves(self, space: Space, path: "Path", room: Room) -> tuple[list["Leaf"], list[str]]:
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
    """Returns the file of a space. One of the user's own whose values are strings, such as a mission, is a Text."""
    if space.shape is None and getattr(space.dtype, "kind", "O") in "US":
        return by_name()["Text"]
    return next((each for each in by_name().values() if isinstance(space, each.SPACE)), None)
