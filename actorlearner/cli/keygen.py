"""Write the keys with which a learner admits only its own actors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)


def run(arguments: Namespace) -> int:
    from actorlearner.transport import keys

    keys.write(folder := arguments.folder.expanduser())
    print(f"wrote {folder / 'learner.key'} for `learner --key`, and {folder / 'actor.key'} for `actor --key`")
    return 0
