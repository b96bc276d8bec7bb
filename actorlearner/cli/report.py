"""Draw one or more runs as a page or a picture."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="+", type=Path, help="A run, its checkpoint, or a folder of runs.")
    parser.add_argument("--out", required=True, metavar="FILE", type=Path, help="An .html page or a .png picture.")


def run(arguments: Namespace) -> int:
    from actorlearner.tools import report

    print(report.write([path.expanduser() for path in arguments.run], arguments.out.expanduser()))
    return 0
