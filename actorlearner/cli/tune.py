"""Find the fastest layout for this machine, and write it as TOML. For what learns best, see `search`."""

import os
import shlex
import time
from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from actorlearner import processes
from actorlearner.cli import flags, train
from actorlearner.config import toml
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local import PRELOAD, PRELOAD_WITHOUT_TORCH
from actorlearner.launch.request import complete, gather
from actorlearner.runs import files
from actorlearner.runs.console import log, print_messages


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE", help="A new TOML file. [tuned.toml]")
    parser.add_argument("--seconds", type=flags.seconds, default=50, metavar="TIME", help="The time to take. [50]")
    train.configure(parser)
    parser.epilog = "It tries --actors, --envs-per-actor, --threads, --precision and --inference, unless given."


def run(arguments: Namespace) -> int:
    deadline = time.monotonic() + arguments.seconds
    out = _new_file(arguments.out)
    pinned = gather(None, flags.options_in(arguments), as_flags=True)
    given = gather(arguments.source, flags.options_in(arguments), as_flags=True)
    processes.preload(PRELOAD_WITHOUT_TORCH, pristine=True)
    processes.preload(PRELOAD, pristine=True)
    from actorlearner.launch.local.signals import Signals
    from actorlearner.tools.tuning import Sizing, Tuner, climb

    given = complete(given)

    def speed(layout: Sizing) -> float | None:
        if (found := tuner.speed(layout)) is not None:
            print(_row(*layout, f"{found:,.0f}" if found else "cannot run"), flush=True)
        return found

    print_messages(quiet=True)
    told: dict[str, object] = {}  # or every trial would repeat the warnings of the first
    log.handlers[0].addFilter(lambda record: told.setdefault(record.getMessage(), record) is record)
    with Signals() as signals:
        tuner = Tuner(given, pinned, deadline, signals)
        print(_row(*tuner.start._fields, "steps/s"), flush=True)
        speeds = climb(tuner.start, tuner.options, speed)
    if speeds:
        best = list(speeds)[-1]
        gain = f"{speeds[best] / speeds[tuner.start]:.2f}x the first" if len(speeds) > 1 else "nothing beat the first"
        verdict = f"{speeds[best]:,.0f} steps/s; {gain}"
        options = given | tuner.settled | best._asdict()
        files.write_text(out, f"# Tuned for one machine: {verdict}.\n{toml.dumps(options)}")
        print(f"\n{toml.dumps(best._asdict())}\n{verdict}. Train with: actorlearner train {shlex.quote(str(out))}")
    elif not tuner.interrupted:
        raise RunFailed(f"{arguments.seconds:g} s were too few to time one layout. Raise --seconds.")
    return 128 + tuner.interrupted if tuner.interrupted else 0


def _new_file(out: Path | None) -> Path:
    names = (Path(f"tuned-{number}.toml" if number > 1 else "tuned.toml") for number in count(1))
    out = out.expanduser() if out else next(path for path in names if not path.exists())
    if out.exists():
        raise UsageError(f"{out} exists. Give another --out, or remove it.")
    if not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise UsageError(f"cannot write in the folder {out.parent}. Give another --out.")
    return out


def _row(*cells: object) -> str:
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, (6, 14, 14, 7, 9, 9, 10), strict=True))
