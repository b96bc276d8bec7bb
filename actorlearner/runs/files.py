"""Writes a file so that a reader, or a crash, finds either the old one or the whole new one."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

UNFINISHED = ".unfinished-"


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    draft = path.with_name(f"{UNFINISHED}{path.stem.replace('step-', '')}")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if sync:
        with suppress(OSError), ExitStack() as stack:  # not every system can sync a folder
            stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
            os.fsync(folder)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(text.encode())


def json_object(text: bytes) -> dict[str, Any]:
    """Returns the JSON object in `text`, or an empty one if a crash has cut it short."""
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def append(path: Path, data: bytes) -> None:
    """Appends all of `data`, or none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
