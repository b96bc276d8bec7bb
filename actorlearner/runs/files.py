"""Writes a file so that a reader, or a crash, finds either the old one or the whole new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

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
    with suppress(OSError):  # not every system can sync a folder
        if sync:
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(text.encode())


def append(path: Path, data: bytes) -> None:
    """All of it, or none."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
