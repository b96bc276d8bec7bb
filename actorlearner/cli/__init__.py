"""Runs the command line. Each command's module has `configure(parser)` and `run(arguments)`, and imports torch late."""

import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from actorlearner.cli.flags import Parser
from actorlearner.errors import RunFailed, UsageError, scrubbed, suggestion
from actorlearner.runs.console import print_messages

_NAMES = ["check", "train", "resume", "eval", "compare", "report", "export", "record", "search", "tune"]
_NAMES += ["learner", "actor", "keygen", "presets"]
COMMANDS = {name: import_module(f"actorlearner.cli.{name}") for name in _NAMES}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="actorlearner", description="Asynchronous actor-learner reinforcement learning.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    if os.getcwd() not in sys.path:  # as under `python -m`, but last, so that it hides no installed package
        sys.path.append(os.getcwd())
    try:
        if words and not words[0].startswith("-") and words[0] not in COMMANDS:
            raise UsageError(f"unknown command {words[0]}.{suggestion(words[0], COMMANDS)} See `actorlearner --help`.")
        if not words or words[0] not in COMMANDS:
            parser.parse_args(words)
            parser.print_help()
            return 2
        print_messages()
        return COMMANDS[words[0]].run(commands.choices[words[0]].parse_args(words[1:]))
    except (UsageError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        sys.excepthook = _print_traceback
        raise


def _print_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """Prints what Python would, but without secrets. Gymnasium, for one, quotes an env's keywords in its errors."""
    print(scrubbed("".join(traceback.format_exception(error))), end="", file=sys.stderr)
