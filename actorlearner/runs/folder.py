"""Manages a run's folder, which one learner at a time may write to."""

import hashlib
import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from actorlearner.config import imports
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.runs import files

log = logging.getLogger(__name__)
FORMAT = 1
_OURS = ("run.json", "config.toml", "metrics.jsonl", "summary.json", "checkpoints", "tensorboard")


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def _marks_of(path: Path) -> dict[str, object]:
    """Returns what the run.json in `path` holds, or nothing if it is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return files.json_object((path / "run.json").read_bytes())
    return {}


def was_begun_by_this_launch(path: Path) -> bool:
    return _marks_of(path).get("launch") == _launch()


def _launch() -> str:
    """Returns an id that all attempts of one torchrun share. Their error files are in LAUNCH/attempt_N/RANK."""
    errors = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return hashlib.sha256(str(errors[2] if len(errors) > 3 else os.getppid()).encode()).hexdigest()[:16]


def home_of(run: Path, checked: bool = True) -> Path:
    """Returns the run folder that `run` is, or is a checkpoint of."""
    home = run.absolute().parent.parent if run.is_file() else run
    if checked and not is_run(home):
        hint = "Use it with --warm-start." if run.is_file() else "Name the folder that `train` printed."
        raise UsageError(f"{run} is {'not in a' if run.is_file() else 'no'} run folder. {hint}")
    return home


def goes_on(path: Path, resume_if_exists: bool) -> bool:
    """Returns whether the run in `path` is to be resumed. If not, the folder must be free for a new one."""
    if not (resumes := resume_if_exists and is_run(path)):
        refuse_if_taken(path)
    return resumes


def refuse_if_taken(path: Path) -> None:
    if is_run(path):
        raise UsageError(
            f"{path} already holds a run. Go on with it with `actorlearner resume` or --resume-if-exists, "
            "or choose another --run-dir."
        )
    if taken := [name for name in _OURS if (path / name).exists()]:
        raise UsageError(
            f"{path} already holds {', '.join(taken)}, which a run would overwrite. Choose another --run-dir."
        )


def new_path(env: str, algo: str) -> Path:
    """Makes a new folder under runs/, so that no other run can take it, and returns its path."""
    label = f"{imports.short_name(env)}-{imports.short_name(algo)}"
    stem = re.sub(r"[^\w.-]+", "-", label).strip("-.").lower()[-60:] + time.strftime("-%Y%m%d-%H%M%S")
    with explain_os_error("make a folder under runs/", "Choose a --run-dir."):
        return _make_new(Path("runs"), stem)


def _make_new(parent: Path, stem: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (path := parent / (stem if number == 1 else f"{stem}-{number}")).mkdir()
            break
    return path


class Folder(os.PathLike[str]):
    """Holds a run's folder. Its `path` may change while the run goes on, so it is to be read at each use."""

    def __init__(self, path: Path) -> None:
        """Makes the folder and locks it."""
        self._id: str | None = None  # stands in run.json from `begin` on, and tells this folder from any other
        self._texts: dict[str, str] = {}  # of the files that make a folder a run's
        self._moving = threading.Lock()
        with explain_os_error(f"write to {path}", "Choose another --run-dir."):
            path.mkdir(parents=True, exist_ok=True)
            self._hold(path)

    @property
    def path(self) -> Path:
        """Returns where the run's files go: it follows a folder that was moved, and replaces one that is gone."""
        with self._moving:
            if self._id and not self._owns(self._path):
                self._relocate()
            return self._path

    def __fspath__(self) -> str:
        return str(self.path)

    def mode(self) -> str:
        """Returns the command that started the run."""
        marks = _marks_of(self.path)
        if not isinstance(version := marks.get("format"), int) or not isinstance(mode := marks.get("mode"), str):
            raise UsageError(f"{self.path} is not a run folder, or its run.json is damaged.")
        if version > FORMAT:
            raise UsageError(
                f"{self.path} has format {version}, and this version reads up to {FORMAT}. Upgrade actorlearner."
            )
        return mode

    def begin(self, mode: str, config: str, step: int, fingerprints: dict[str, str] | None = None) -> None:
        """Readies the folder for a run that goes on from `step`. Later checkpoints are set aside, not deleted."""
        from actorlearner.runs import checkpoints  # late, since a launch reads this module before it imports torch

        new_id = secrets.token_hex(8)
        marks = {"format": FORMAT, "mode": mode, "launch": _launch(), "id": new_id, "fingerprints": fingerprints or {}}
        self._texts = {"run.json": json.dumps(marks, indent=2) + "\n", "config.toml": config}
        with explain_os_error(f"write to {self.path}"):
            self._furnish()
            self._id = new_id
            (self.path / "summary.json").unlink(missing_ok=True)
            for draft in (self.path / "checkpoints").glob(files.UNFINISHED + "*"):
                draft.unlink()
            for later, path in checkpoints.listed(self.path).items():
                if later > step:
                    (aside := self.path / "set-aside").mkdir(exist_ok=True)
                    path.rename(aside / f"{path.stem}-{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}")
                    log.warning(f"moved {path.name}, which is later than where the run goes on, to {aside}")

    def write(self, name: str, data: Mapping[str, object]) -> None:
        text = json.dumps(data, indent=2) + "\n"
        lasts = name != "processes.json"
        if not lasts:  # it is written only when it changes, so a folder that replaces this one needs a copy
            self._texts = self._texts | {name: text}
        files.write_text(self.path / name, text, sync=lasts)

    def close(self) -> None:
        self._id = None
        self._lock.release()

    def _hold(self, path: Path) -> None:
        self._lock = FileLock(path.absolute() / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0.5)
        except Timeout:
            raise UsageError(f"another learner is using {path}. Stop it, or choose another --run-dir.") from None
        self._path = path
        self._absolute = path.resolve()

    def _furnish(self) -> None:
        (self._path / "checkpoints").mkdir(exist_ok=True)
        for name, text in self._texts.items():
            files.write_text(self._path / name, text)

    def _owns(self, path: Path) -> bool:
        with suppress(OSError):  # a folder that cannot be read just now is not lost
            return _marks_of(path).get("id") == self._id
        return path == self._path

    def _relocate(self) -> None:
        before = self._absolute
        if self._owns(before):  # an env has changed the working directory
            self._path = before
            return
        # The system knows where the open lock file has gone.
        locks = [Path(file.path) for file in psutil.Process().open_files() if file.path.endswith(".lock")]
        if moved := next((lock.parent for lock in locks if self._owns(lock.parent)), None):
            self._path = moved
            self._absolute = moved
            log.warning(f"the run's folder {before} was moved. The run goes on in {moved}")
        else:
            self._lock.release()
            self._hold(_make_new(before.parent, f"{before.name}-continued"))
            self._furnish()
            log.warning(f"the run's folder {before} is gone, with its checkpoints. The run goes on in {self._path}")
