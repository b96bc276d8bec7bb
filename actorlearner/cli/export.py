"""Write a run's policy as one file that needs no actorlearner."""

from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from actorlearner.errors import UsageError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder or a checkpoint file.")
    parser.add_argument("--out", required=True, metavar="FILE", type=Path, help="Ends in .onnx, or in .pt2 for torch.")
    parser.add_argument("--best", action="store_true", help="Take the best checkpoint, and not the newest.")


def run(arguments: Namespace) -> int:
    out = arguments.out.expanduser()
    if out.suffix.lower() not in (".onnx", ".pt2") or out.is_dir():
        raise UsageError(f"--out must name a file that ends in .onnx or .pt2, not {out}.")
    if out.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UsageError("ONNX needs the `onnx` extra: in the checkout, pip install '.[onnx]'. A .pt2 file does not.")

    from actorlearner import hardware
    from actorlearner.launch.policies import saved_policy
    from actorlearner.runs import checkpoints
    from actorlearner.runs.console import print_messages
    from actorlearner.tools.export.writing import export

    print_messages()
    path, checkpoint = checkpoints.chosen(arguments.run.expanduser(), arguments.best)
    policy = saved_policy(checkpoint)
    print(f"Exporting {path}", flush=True)
    with hardware.computing(1):
        print(export(policy, out))
    return 0
