"""Reads and writes checkpoints: `torch.save` archives of tensors and plain data, with a SHA-256 in the comment."""

import errno
import hashlib
import logging
import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from actorlearner.errors import RunFailed, UsageError
from actorlearner.runs import files, migrations

log = logging.getLogger(__name__)
FORMAT = 3
_MARK = b"sha256:"
_TRAILER = 2 + len(_MARK) + 64  # the comment's length, and the comment
_PARTS = {"options", "policies", "run"}


class Damaged(UsageError):
    """The file is not a whole checkpoint."""


def write(path: Path, state: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None
        end = file.seek(-2, os.SEEK_END)
        comment = _MARK + _digest(file, end)
        file.seek(end)
        file.write(len(comment).to_bytes(2, "little") + comment)


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            _verify(file)
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        version = int(state["format"])
        for older in range(version, FORMAT):
            migrations.STEPS[older](state)
        state["format"] = max(version, FORMAT)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # what a broken archive raises is not documented
        if _lies_with_the_machine(error):
            cause = f"{type(error).__name__}: {error}".removesuffix(": ").rstrip(".")
            raise RunFailed(f"cannot read {path}: {cause}. The file may well be whole, and is left as it is.") from None
        raise Damaged(f"{path} is damaged, or is no checkpoint: {str(error).partition('.')[0][:120]}.") from None
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade actorlearner.")
    if missing := _PARTS - state.keys():
        raise Damaged(f"{path} is damaged, or is no checkpoint: it lacks {', '.join(sorted(missing))}.")
    return state


def _lies_with_the_machine(error: BaseException) -> bool:
    """Says whether memory or the disk has failed. A broken archive gives EINVAL, by seeking to before its start."""
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)
    if isinstance(error, MemoryError) or re.search(r"(?i)allocate|bad_alloc|(out of|not enough) memory", str(error)):
        return True
    return error.__context__ is not None and isinstance(error.__context__, MemoryError)


def listed(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints of a run folder by step, oldest first."""
    found = ((re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in (folder / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def newest(run: Path) -> tuple[Path, dict[str, Any]]:
    """Reads a checkpoint file itself, or the newest good one of a run folder."""
    if run.is_file():
        return run, read(run)
    if not run.is_dir():
        raise UsageError(f"there is no run folder or checkpoint at {run}.")
    paths = list(listed(run).values())
    for path in reversed(paths):
        try:
            return path, read(path)
        except Damaged as error:
            log.warning(f"{error} Trying the one before it.")
    if paths:
        raise UsageError(f"every checkpoint in {run} is damaged. Restore one from a copy, or train in a new folder.")
    raise UsageError(f"{run} has no checkpoint. Name a run folder that has saved one, or start again with `train`.")


def to_resume(run: Path) -> tuple[Path, Mapping[str, Any]]:
    """Reads what `newest` does, with the replay buffer that a resume is to have."""
    path, state = newest(run)
    return path, with_buffer(path, state)


def with_buffer(path: Path, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a best checkpoint, which is written without its replay buffer, the newest that its run has saved."""
    if not state["options"].get("save_replay") or _has_buffer(state):
        return state
    for other in reversed(listed(path.parent.parent).values()):
        with suppress(Damaged):
            if other.name != path.name and _has_buffer(donor := read(other)):
                log.info(f"{path.name} has no replay buffer, so that of {other.name} comes back")
                feeds = {name: {"feed": each["feed"]} for name, each in donor["policies"].items()}
                return {**state, "policies": {name: each | feeds[name] for name, each in state["policies"].items()}}
    return state


def _has_buffer(state: Mapping[str, Any]) -> bool:
    return any("buffer" in policy.get("feed", ()) for policy in state["policies"].values())


def chosen(run: Path, best: bool | None = None) -> tuple[Path, dict[str, Any]]:
    """Reads a file, or the checkpoint that a run folder stands behind. True takes its `best`, and False its newest."""
    if best and run.is_file():
        raise UsageError(f"{run} is one checkpoint already. Drop --best, or name its run folder.")
    path, state = newest(run)
    if best is None and run.is_dir() and (step := state.get("kept", {}).get("chosen")):
        try:
            return (wanted := path.with_name(f"step-{step}.pt")), state if wanted == path else read(wanted)
        except UsageError as error:
            log.warning(f"{error} It was the run's better policy. The last one is taken instead.")
    if not best:
        return path, state
    if not (kept := state.get("kept", {}).get("best")):
        raise UsageError(f"{run} has no best checkpoint, since no episode had ended when it last saved. Drop --best.")
    wanted = path.with_name(f"step-{kept[1]}.pt")
    return wanted, state if wanted == path else read(wanted)


def _verify(file: IO[bytes]) -> None:
    end = max(0, file.seek(0, os.SEEK_END) - _TRAILER)
    file.seek(end)
    trailer = file.read()
    if trailer[2:].startswith(_MARK):
        if trailer[2 + len(_MARK) :] != _digest(file, end):
            raise ValueError("its checksum does not match")
        return
    # One that a user has edited and saved again has only the archive's own checksums.
    with zipfile.ZipFile(file) as archive:
        if any(entry.compress_type for entry in archive.infolist()) or archive.testzip():
            raise ValueError("its checksum does not match")


def _digest(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, size, 2**22):
        digest.update(file.read(min(2**22, size - start)))
    return digest.hexdigest().encode()
