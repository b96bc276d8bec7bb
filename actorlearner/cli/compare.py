"""Play runs and rules on the same episodes, and say whether they differ."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli import playing
from actorlearner.config import imports
from actorlearner.errors import UsageError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help=f"{playing.PLAYER} The first is the baseline.")
    playing.configure(parser, "100")
    parser.add_argument("--against", metavar="NAME", help="The opponent that all meet, in a game.")
    parser.add_argument("--out", type=Path, metavar="FILE", help="Also write an .html page, with pictures.")


def run(arguments: Namespace) -> int:
    given = playing.options_of(arguments, 100, [])
    if len(set(names := arguments.names)) < len(names):
        raise UsageError("a name is given twice.")
    from actorlearner.tools import report
    from actorlearner.tools.comparison import compare
    from actorlearner.tools.players import player_of

    if arguments.out:
        report.require_page(arguments.out)
    labels = [name if imports.is_plain_name(name) else imports.short_name(name) for name in names]
    labels = labels if len(set(labels)) == len(labels) else names
    players = {label: player_of(name, arguments.best) for label, name in zip(labels, names, strict=True)}
    comparison = compare(players, given, arguments.against)
    try:
        print(comparison)
    finally:  # the page is worth having even if nobody reads the table
        if arguments.out:
            print(f"\nwrote {comparison.write(arguments.out)}")
    return 0
