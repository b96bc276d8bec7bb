"""Manages the folder of a study, which holds its options and, in folders of their own, its runs."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from actorlearner.config import imports, loading, toml
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import names_where
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.launch.request import complete
from actorlearner.runs import files, folder

log = logging.getLogger(__name__)
FORMAT = 1
_MARKS = "study.json"
_LAYOUT = ("run_dir", "resume_if_exists")
_MAY_CHANGE = {"max_seconds", "launcher", "sbatch", "device", "threads", *names_where(lambda each: each.incidental)}
_BUDGETS = {"seeds": {"seeds", "steps"}, "search": set()}


def marks_of(path: Path) -> dict[str, Any]:
    """Returns what a study's folder says of itself, such as its `kind`, or nothing for any other path."""
    marks = files.json_object((path / _MARKS).read_bytes()) if (path / _MARKS).is_file() else {}
    if marks.get("format", FORMAT) > FORMAT:
        raise UsageError(f"{path} has format {marks['format']}, and this version reads {FORMAT}. Upgrade actorlearner.")
    return marks


def saved_marks(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the marks of the study that some options go on with, if there is one."""
    return marks_of(Path(given["run_dir"]).expanduser()) if given.get("run_dir") else {}


class StudyFolder(folder.Folder):
    def __init__(self, given: Mapping[str, Any], kind: Literal["seeds", "search"]) -> None:
        """Makes and locks the folder in the options. A study goes on only as the experiment that it was."""
        wanted = given.get("run_dir")
        path = Path(wanted).expanduser() if wanted else folder.new_path(imports.name_of(given["env"]), kind)
        self._options = {name: value for name, value in given.items() if name not in _LAYOUT}
        self.marks = marks_of(path)
        self.changes: set[str] = set()  # the options that differ from those that the study had
        if not self.marks:
            if folder.is_run(path):
                raise UsageError(f"{path} holds a single run. Choose another --run-dir.")
            folder.refuse_if_taken(path)
        elif self.marks["kind"] != kind:
            raise UsageError(f"{path} holds a study of another kind ({self.marks['kind']}). Choose another --run-dir.")
        elif not given.get("resume_if_exists"):
            raise UsageError(
                f"{path} already holds runs. Go on with them with `actorlearner resume` or --resume-if-exists, "
                "or choose another --run-dir."
            )
        else:
            self.changes = self._changes(path)
            if named := sorted(self.changes - _MAY_CHANGE - _BUDGETS[kind]):
                raise UsageError(f"the runs in {path} had another {', '.join(named)}. Choose another --run-dir.")
            log.info(f"going on with the {kind} in {path}")
        super().__init__(path)
        self.marks |= {"format": FORMAT, "kind": kind}

    def _changes(self, path: Path) -> set[str]:
        saved = plain(complete(loading.parse_all(toml.read(path / "config.toml")[0], [], str)))
        now = plain(self._options)
        return {name for name in saved.keys() | now.keys() if saved.get(name) != now.get(name)}

    def save(self, **marks: object) -> None:
        self.marks |= marks
        with explain_os_error(f"write to {self.path}"):
            files.write_text(self.path / "config.toml", toml.dumps(self._options))
            self.write(_MARKS, self.marks)
