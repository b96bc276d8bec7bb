"""Score a run's policy."""

import json
import math
import statistics
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from actorlearner.cli.flags import add_options, options_in, positive
from actorlearner.config import sources
from actorlearner.config.schema import Config, flag

_OPTIONS = ("env", "env_backend", "env_kwargs", "wrappers", "sticky_actions", "seed")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="A run folder or a checkpoint file.")
    parser.add_argument("--episodes", type=positive, default=20, metavar="N", help="[20]")
    parser.add_argument("--envs", type=positive, default=8, metavar="N", help="Envs to step at once. [8]")
    parser.add_argument(
        "--stochastic", action="store_true", help="Sample actions as in training, and do not take the best."
    )
    parser.add_argument("--json", action="store_true", help="Print one object, with episodes, mean_return and returns.")
    add_options(parser, _OPTIONS)


def run(arguments: Namespace) -> int:
    problems: list[str] = []
    given = sources.parse_all(options_in(arguments), problems, flag)
    sources.refuse(problems)

    from actorlearner import hardware
    from actorlearner.evaluation import evaluate
    from actorlearner.launch.policies import saved_policy
    from actorlearner.runs import checkpoints
    from actorlearner.runs.console import print_messages

    print_messages()
    path, checkpoint = checkpoints.newest(arguments.run.expanduser())
    config = Config.of(sources.restore(checkpoint["options"]) | given)
    with redirect_stdout(sys.stderr), hardware.computing(1):  # what an env prints would spoil the JSON
        returns = evaluate(
            saved_policy(checkpoint), config, arguments.episodes, arguments.envs, not arguments.stochastic
        )
    returns = [score for score in returns if math.isfinite(score)]
    mean = statistics.fmean(returns) if returns else None
    if arguments.json:
        print(json.dumps({"episodes": len(returns), "mean_return": mean, "returns": returns}))
    elif returns:
        spread = f"deviation {statistics.pstdev(returns):.2f}, from {min(returns):g} to {max(returns):g}"
        print(f"{path}: mean return {mean:.2f} over {len(returns)} episodes ({spread})")
    return 0 if returns else 1
