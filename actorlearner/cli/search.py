"""Find the settings that learn best, and write them as TOML. For speed, see `tune`."""

from argparse import ArgumentParser, Namespace

from actorlearner import processes
from actorlearner.cli import flags, train
from actorlearner.errors import UsageError
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.request import gather


def add_trials(parser: ArgumentParser) -> None:
    parser.add_argument("--trials", type=flags.positive, metavar="N", help="The settings that a search tries.")


def configure(parser: ArgumentParser) -> None:
    add_trials(parser)
    text = "As in lr=1e-5..1e-2 core=none,gru. [what the algorithm declares, but for the options that are given]"
    parser.add_argument("--vary", nargs="+", action="extend", metavar="OPTION=VALUES", help=text)
    train.configure(parser)
    parser.epilog = "--max-seconds is the time of the whole search, and --steps each trial's budget."


def run(arguments: Namespace) -> int:
    pinned = gather(None, flags.options_in(arguments), as_flags=True)
    given = gather(arguments.source, flags.options_in(arguments), as_flags=True)
    if wrong := [word for word in arguments.vary or () if "=" not in word]:
        raise UsageError(f"--vary takes pairs such as lr=1e-5..1e-2 or core=none,gru, not {wrong[0]!r}.")
    vary = arguments.vary and dict(word.split("=", 1) for word in arguments.vary)
    processes.preload(PRELOAD, pristine=True)
    from actorlearner.tools.search import run_search

    result = run_search(given, pinned, arguments.trials, vary)
    return 128 + result.signal if "signal" in result.summary else 0
