"""Finds the files that an env holds open for writing from their start, where a second copy would overwrite them."""

import gc
import io
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

_MOST_OBJECTS = 5000  # that are looked at, the nearest to the env first
_MOST_PARTS = 500  # of one object; one with more holds data


def written_by(env: object) -> dict[tuple[int, int], tuple[str, tuple[int, int]]]:
    """Returns each such file's name and which opening of it this is, by the file's device and inode."""
    found = {}
    for each in _reachable(env):
        if isinstance(each, io.IOBase):
            with suppress(OSError, ValueError, AttributeError):  # it is closed, or is no file
                mode, name, status = each.mode, each.name, os.fstat(each.fileno())  # type: ignore[attr-defined]
                if "w" in str(mode) and each.fileno() > 2 and stat.S_ISREG(status.st_mode):
                    found[status.st_dev, status.st_ino] = str(name), (os.getpid(), each.fileno())
    return found


def _reachable(root: object) -> Iterator[object]:
    """Yields what an object holds, however deeply, as through a wrapper, a CSV writer or a logger."""
    queue, seen = [root], {id(root)}
    for each in queue:
        yield each
        if len(queue) < _MOST_OBJECTS and len(parts := gc.get_referents(each)) <= _MOST_PARTS:
            for part in filter(gc.is_tracked, parts):
                if id(part) not in seen and not issubclass(type(part), type | ModuleType | FunctionType):
                    seen.add(id(part))
                    queue.append(part)
