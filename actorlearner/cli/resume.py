"""Go on with a run from its newest good checkpoint, or with a folder of seeds or a search."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from actorlearner.cli import search, train
from actorlearner.cli.flags import add_options
from actorlearner.errors import UsageError
from actorlearner.launch.studies.folder import marks_of


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [options]"
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder, a checkpoint in one, or a study's folder.")
    search.add_trials(parser)
    add_options(parser)


def run(arguments: Namespace) -> int:
    path = arguments.run.expanduser()
    kind = marks_of(path).get("kind")
    if arguments.trials and kind != "search":
        raise UsageError(f"--trials is for a search, and {path} holds none.")
    if not kind:
        return train.run(arguments, resume=path)
    if "run_dir" in arguments:
        raise UsageError("a study goes on in its own folder: drop --run-dir.")
    vars(arguments).update(source=path / "config.toml", run_dir=str(path), resume_if_exists=True, vary=None)
    return (search if kind == "search" else train).run(arguments)
