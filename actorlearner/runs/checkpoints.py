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
from typing import IO, Any, NotRequired, TypedDict

import torch

from actorlearner.errors import RunFailed, UsageError
from actorlearner.learner.progress import ProgressState
from actorlearner.policy.record import SavedPolicy
from actorlearner.runs import files, migrations
from actorlearner.runs.league import LeagueState
from actorlearner.runs.seeds import seed_runs

log = logging.getLogger(__name__)
FORMAT = 3
_MARK = b"sha256:"
_TRAILER = 2 + len(_MARK) + 64  # the comment's length, and the comment


class SavedEntry(TypedDict):
    """Is the judge's `Entry` as plain data."""

    step: int
    score: list[float]  # the mean and its standard error
    conditions: dict[str, Any]
    longest: int
    excess: NotRequired[float]


class Kept(TypedDict):
    """Holds what the judge had decided when a checkpoint was written."""

    best: SavedEntry | None
    latest: SavedEntry | None
    lowest: float
    chosen: int | None  # the step of the best, if the run stands behind that
    epochs: list[int]  # the steps whose checkpoints are kept for good


class Checkpoint(TypedDict):
    """Holds a run at one step. The `run` of a policy that was saved alone has only its counts of steps and episodes."""

    format: NotRequired[int]  # `write` adds it
    options: dict[str, Any]  # as plain data
    policies: dict[str, SavedPolicy]
    run: ProgressState
    league: NotRequired[LeagueState]
    kept: NotRequired[Kept]  # in a run folder
    copied_from: NotRequired[str]  # in the copy of an opponent


class Damaged(UsageError):
    """The file is not a whole checkpoint."""


def write(path: Path, state: Mapping[str, object]) -> None:
    with files.replacing(path) as file:
        try:
            torch.save({"format": FORMAT, **state}, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None
        end = file.seek(-2, os.SEEK_END)
        comment = _MARK + _digest(file, end)
        file.seek(end)
        file.write(len(comment).to_bytes(2, "little") + comment)


def read(path: Path) -> Checkpoint:
    """Returns a checkpoint in the present format. A lack of memory or a failing disk is never taken for damage."""
    is_ours = False
    try:
        with path.open("rb") as file:
            is_ours = _verify(file)
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        version = int(state["format"])
        for older in range(version, FORMAT):
            migrations.STEPS[older](state)
        state["format"] = max(version, FORMAT)
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        # torch reports a lack of memory as a RuntimeError.
        if is_ours or isinstance(error, MemoryError | OSError | RuntimeError):
            cause = f"{type(error).__name__}: {error}".removesuffix(": ").rstrip(".")
            raise RunFailed(f"cannot read {path}: {cause}. The file may well be whole, and is left as it is.") from None
        raise Damaged(f"{path} is damaged, or is no checkpoint: {str(error).partition('.')[0][:120]}.") from None
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade actorlearner.")
    if missing := Checkpoint.__required_keys__ - state.keys():
        raise Damaged(f"{path} is damaged, or is no checkpoint: it lacks {', '.join(sorted(missing))}.")
    return state


def listed(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints of a run folder by step, oldest first."""
    found = ((re.fullmatch(r"step-(\d+)\.pt", path.name), path) for path in (folder / "checkpoints").glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def newest(run: Path) -> tuple[Path, Checkpoint]:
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
    if seeds := seed_runs(run):
        raise UsageError(
            f"{run} holds a run for each of several seeds. Name one, such as {next(iter(seeds.values()))}."
        )
    if paths:
        raise UsageError(f"every checkpoint in {run} is damaged. Restore one from a copy, or train in a new folder.")
    raise UsageError(f"{run} has no checkpoint. Name a run folder that has saved one, or start again with `train`.")


def to_resume(run: Path) -> tuple[Path, Checkpoint]:
    """Reads what `newest` does, with the replay buffer that a resume is to have."""
    path, state = newest(run)
    return path, with_buffer(path, state)


def with_buffer(path: Path, state: Checkpoint) -> Checkpoint:
    """Gives a best checkpoint, which is written without its replay buffer, the newest that its run has saved."""
    if not state["options"].get("save_replay") or _has_buffer(state):
        return state
    for other in reversed(listed(path.parent.parent).values()):
        with suppress(Damaged):
            if other.name != path.name and _has_buffer(donor := read(other)):
                log.info(f"{path.name} has no replay buffer, so that of {other.name} comes back")
                for name, policy in state["policies"].items():
                    policy["feed"] = donor["policies"][name]["feed"]
                break
    return state


def has_nan(state: Checkpoint) -> bool:
    weights = (value for policy in state["policies"].values() for value in policy["weights"].values())
    return any(isinstance(value, torch.Tensor) and value.isnan().any() for value in weights)


def _has_buffer(state: Checkpoint) -> bool:
    return any("buffer" in policy.get("feed", ()) for policy in state["policies"].values())


def chosen(run: Path, best: bool | None = None) -> tuple[Path, Checkpoint]:
    """Reads a file, or the checkpoint that a run folder stands behind. True takes its `best`, and False its newest."""
    if best and run.is_file():
        raise UsageError(f"{run} is one checkpoint already. Drop --best, or name its run folder.")
    path, state = newest(run)
    kept = state.get("kept")

    def of_step(step: int) -> tuple[Path, Checkpoint]:
        wanted = path.with_name(f"step-{step}.pt")
        return wanted, state if wanted == path else read(wanted)

    if best is None and run.is_dir() and kept and kept["chosen"]:
        try:
            return of_step(kept["chosen"])
        except UsageError as error:
            log.warning(f"{error} It was the run's better policy. The last one is taken instead.")
    if not best:
        return path, state
    if not (kept and kept["best"]):
        raise UsageError(f"{run} has no best checkpoint, since no episode had ended when it last saved. Drop --best.")
    return of_step(kept["best"]["step"])


def _verify(file: IO[bytes]) -> bool:
    """Raises an error unless the file is a whole archive of torch's. Says whether it is just as we wrote it."""
    end = max(0, file.seek(0, os.SEEK_END) - _TRAILER)
    file.seek(end)
    trailer = file.read()
    if trailer[2:].startswith(_MARK):
        if trailer[2 + len(_MARK) :] != _digest(file, end):
            raise ValueError("its checksum does not match")
        return True
    # One that a user has edited and saved again has only the archive's own checksums.
    try:
        with zipfile.ZipFile(file) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                raise ValueError("torch did not write it")
            if any(entry.compress_type for entry in archive.infolist()) or archive.testzip():
                raise ValueError("its checksum does not match")
    except (OSError, RuntimeError) as error:
        # A broken archive makes zipfile seek to before its start, or ask for a password.
        if isinstance(error, RuntimeError) or error.errno == errno.EINVAL:
            raise ValueError("its archive is broken") from None
        raise
    return False


def _digest(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    digest = hashlib.sha256()
    for start in range(0, size, 2**22):
        digest.update(file.read(min(2**22, size - start)))
    return digest.hexdigest().encode()
