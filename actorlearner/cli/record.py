"""Write the episodes of a rule or a run as a Minari dataset, which --demos takes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli import playing


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=playing.PLAYER.replace(" a folder of seeds,", ""))
    parser.add_argument("--out", required=True, type=Path, metavar="PATH", help="A new folder for the dataset.")
    playing.configure(parser, "20")


def run(arguments: Namespace) -> int:
    given = playing.options_of(arguments, 20, [])
    from actorlearner.tools.players import player_of
    from actorlearner.tools.recording import write_episodes

    write_episodes(player_of(arguments.name, arguments.best), arguments.out.expanduser(), given)
    return 0
