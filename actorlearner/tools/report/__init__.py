"""Compares runs. It reads only the text files in their folders, and so needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from actorlearner.config import imports
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.runs import files
from actorlearner.tools.report import groups, records


def write(runs: Sequence[Path], out: Path) -> str:
    """Draws the runs as the page or picture that the suffix of `out` names, and returns a line that says so."""
    if out.suffix.lower() not in (".html", ".png"):
        raise UsageError(f"cannot tell what to write to {out}. End --out in .html or .png.")
    imports.require_extra("report", "a report", "jinja2", "matplotlib")
    from actorlearner.tools.report.layout import page, picture

    folders = records.find(runs)
    with explain_os_error(f"write {out}", "Choose another --out."):
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as file:  # opened first, so that a bad --out is told before the slow part
            compared = groups.gather([records.read(folder, name) for name, folder in folders.items()])
            file.write((page if out.suffix.lower() == ".html" else picture)(compared))
    return f"wrote {records.legible(str(out))}: {groups.counted(compared)}"


def require_page(out: Path) -> None:
    """Refuses a page that could not be written, before the work that it is to show."""
    if out.suffix.lower() != ".html":
        raise UsageError(f"cannot tell what to write to {out}. End its name in .html.")
    imports.require_extra("report", "a page", "jinja2", "matplotlib")


def write_page(out: Path, template: str, **contents: object) -> Path:
    require_page(out)
    from actorlearner.tools.report.layout import filled

    with explain_os_error(f"write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as file:
            file.write(filled(template, **contents))
    return out
