"""Draw one or more runs as a page or a picture."""

from argparse import ArgumentParser
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--out", required=True, metavar="FILE", type=Path)
