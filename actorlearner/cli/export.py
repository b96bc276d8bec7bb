"""Write a run's policy as one file that needs no actorlearner."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from actorlearner.cli.playing import BEST


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder or a checkpoint file.")
    parser.add_argument("--out", required=True, metavar="FILE", type=Path, help="Ends in .c, .onnx or .pt2.")
    parser.add_argument("--best", action=BooleanOptionalAction, help=BEST)
    parser.add_argument("--name", help="The policy to export, if the run has several.")


def run(arguments: Namespace) -> int:
    from actorlearner.launch.policies import saved_policy
    from actorlearner.runs import checkpoints
    from actorlearner.tools.export.writing import export

    path, checkpoint = checkpoints.chosen(arguments.run.expanduser(), arguments.best)
    print(f"Exporting {path}", flush=True)
    print(export(saved_policy(checkpoint, name=arguments.name), arguments.out.expanduser()))
    return 0
