"""Train with a learner and its local actors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli.flags import add_options, options_in
from actorlearner.launch.api import start
from actorlearner.launch.request import gather


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [SOURCE] [options]"
    parser.epilog = (
        "`--algo ppo --help` adds an algorithm's own options. Many defaults follow the task and the budget, "
        "and a run's config.toml has those that applied."
    )
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="A preset's name or a TOML file.")
    add_options(parser)


def run(arguments: Namespace, mode: str = "train", resume: Path | None = None) -> int:
    options = gather(getattr(arguments, "source", None), options_in(arguments), as_flags=True)
    result = start(options, mode, resume, pristine=True)
    return 128 + result.signal if "signal" in result.summary else 0
