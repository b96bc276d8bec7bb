"""Remembers which env and which code an actor has loaded, so that it never steps them for a run that has others."""

import sys
import zlib
from contextlib import suppress
from pathlib import Path

from actorlearner.errors import RunFailed


class LoadedEnv:
    def __init__(self, pinned: str | None) -> None:
        """`pinned` is the env that the actor steps whatever its learner names."""
        self._pinned = pinned
        self._named: str | None = None  # by the first learner
        self._checksums: dict[str, int | None] = {}

    def note(self, named: str) -> None:
        """Is called once the env has been made for a learner that names it so."""
        self._named = self._named or named
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] not in sys.stdlib_module_names:
                file = getattr(module, "__dict__", {}).get("__file__")  # an attribute may set off a lazy import
                if isinstance(file, str) and file.endswith(".py") and file not in self._checksums:
                    self._checksums[file] = _checksum(file)

    def require_current(self, named: str) -> None:
        """Refuses to join a learner again with another env than it names, or with code that has been edited since."""
        if self._pinned and self._named and named not in (self._named, self._pinned):
            raise RunFailed(
                f"this actor steps {self._pinned} for a run on {self._named}, but the learner there now trains on "
                f"{named}. Start the actor again, with that run's --env."
            )
        for file, checksum in self._checksums.items():
            if _checksum(file) != checksum:
                raise RunFailed(f"{file} has changed since this actor loaded it. Start the actor again.")


def _checksum(file: str) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(file).read_bytes())
    return None
