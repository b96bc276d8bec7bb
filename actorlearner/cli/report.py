"""Draw one or more runs as a page or a picture."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.errors import UsageError
from actorlearner.runs import files


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", nargs="+", type=Path, help="A run folder, one of its checkpoints, or a folder of runs."
    )
    parser.add_argument("--out", required=True, metavar="FILE", type=Path, help="An .html page or a .png picture.")


def run(arguments: Namespace) -> int:
    out = arguments.out.expanduser()
    if out.suffix.lower() not in (".html", ".png"):
        raise UsageError(f"cannot tell what to write to {out}. End --out in .html or .png.")
    try:
        from actorlearner.tools.report import groups, page, picture, records
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error}: report needs the `report` extra. In the checkout, pip install '.[report]'."
        ) from None

    folders = records.find([path.expanduser() for path in arguments.run])
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as file:  # opened first, so that a bad --out is told before the slow part
            compared = groups.gather([records.read(folder, name) for name, folder in folders.items()])
            file.write((page if out.suffix.lower() == ".html" else picture).render(compared))
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"wrote {records.legible(str(out))}: {groups.counted(compared)}")
    return 0
