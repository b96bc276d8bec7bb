"""Write a run's policy as one file that needs no actorlearner."""

from argparse import ArgumentParser
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument("--out", required=True, metavar="FILE", type=Path)
