"""Go on with a run from its newest good checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli import train
from actorlearner.cli.flags import add_options


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [options]"
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder, or a checkpoint in one.")
    add_options(parser)


def run(arguments: Namespace) -> int:
    return train.run(arguments, resume=arguments.run.expanduser())
