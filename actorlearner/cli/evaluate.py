"""Score a run's policy, watch it, or film it."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from actorlearner.cli.flags import add_options, options_in, positive
from actorlearner.config import loading
from actorlearner.config.schema import Config, EvalConfig, flag
from actorlearner.errors import UsageError
from actorlearner.evaluation.score import Score

log = logging.getLogger(__name__)
_OPTIONS = ("env", "env_backend", "env_kwargs", "wrappers", "sticky_actions", "seed")


def configure(parser: ArgumentParser) -> None:
    add, cap = parser.add_argument, EvalConfig.eval_max_episode_steps
    add("run", metavar="RUN", type=Path, help="A run folder or a checkpoint file.")
    add("--episodes", type=positive, metavar="N", help="[20, or 3 with --video or --render]")
    add("--envs", type=positive, default=8, metavar="N", help="Envs to step at once; one if it is drawn. [8]")
    add("--max-episode-steps", type=positive, metavar="N", help=f"Cut an episode off here. [the run's, or {cap}]")
    add("--stochastic", action="store_true", help="Sample actions as in training, and do not take the best.")
    add("--best", action="store_true", help="Take the checkpoint with the best training return, not the newest.")
    add("--all", action="store_true", help="Score every checkpoint, in a table by step that marks the best.")
    add("--render", action="store_true", help="Show the episodes in a window.")
    add("--video", type=Path, metavar="FILE", help="Write the episodes to an .mp4 or .gif file.")
    add("--json", action="store_true", help="Print one object, with episodes, mean_return, interval and returns.")
    add_options(parser, _OPTIONS)


def run(arguments: Namespace) -> int:
    problems: list[str] = []
    given = loading.parse_all(options_in(arguments), problems, flag)
    if arguments.all and (arguments.best or arguments.render or arguments.video):
        problems.append("--all scores every checkpoint, and --best, --render and --video take one. Drop either.")
    loading.refuse(problems)

    from actorlearner import hardware
    from actorlearner.runs.console import print_messages

    print_messages()
    scores: list[tuple[Path, int, Score]] = []
    with redirect_stdout(sys.stderr), hardware.computing(1):  # what an env prints would spoil the JSON
        for path, checkpoint in _checkpoints(arguments):
            scores.append((path, checkpoint["run"]["env_steps"], _score(checkpoint, given, arguments)))
    rows = [{"checkpoint": str(path), "env_steps": step, **score.describe()} for path, step, score in scores]
    best = max(reversed(rows), key=lambda row: (row["episodes"] > 0, row["mean_return"] or 0))
    if arguments.json:
        table = {"checkpoints": [row | {"best": row is best} for row in rows]} if arguments.all else {}
        print(json.dumps(best | table))
    else:
        print(_table(rows, best) if arguments.all else f"{scores[0][0]}: {scores[0][2]}")
    return 0 if best["episodes"] or arguments.render else 1


def _checkpoints(arguments: Namespace) -> Iterator[tuple[Path, dict[str, Any]]]:
    from actorlearner.runs import checkpoints

    run = arguments.run.expanduser()
    if arguments.all and run.is_file():
        raise UsageError(f"{run} is one checkpoint. Drop --all, or name its run folder.")
    chosen = checkpoints.chosen(run, arguments.best)
    for step, path in checkpoints.listed(run).items() if arguments.all else ():
        if step < chosen[1]["run"]["env_steps"]:
            try:
                yield path, checkpoints.read(path)
            except UsageError as error:  # damaged, or just deleted by a run that is still going
                log.warning(f"{error} It is left out.")
    yield chosen


def _score(checkpoint: Mapping[str, Any], given: Mapping[str, Any], arguments: Namespace) -> Score:
    from actorlearner.evaluation import screens
    from actorlearner.evaluation.scoring import evaluate
    from actorlearner.evaluation.watching import watch
    from actorlearner.launch.policies import saved_policy

    episodes = arguments.episodes or (3 if arguments.video or arguments.render else 20)
    asked = {"eval_episodes": episodes, "eval_envs": arguments.envs, "eval_stochastic": arguments.stochastic}
    asked |= {"eval_max_episode_steps": arguments.max_episode_steps} if arguments.max_episode_steps else {}
    config, policy = Config.of({**loading.restore(checkpoint["options"]), **given, **asked}), saved_policy(checkpoint)
    with ExitStack() as stack:
        shown = [stack.enter_context(screens.video(arguments.video.expanduser()))] if arguments.video else []
        shown += [stack.enter_context(screens.window(str(arguments.run)))] if arguments.render else []
        score = watch(policy, config, shown, live=not arguments.video) if shown else evaluate(policy, config)
    if arguments.video:
        log.info(f"wrote {arguments.video}")
    if score.capped:
        log.warning(
            f"{score.capped} of {len(score.returns)} episodes were capped at {max(score.lengths):,} steps "
            "(--max-episode-steps), and count with their return so far"
        )
    return score


def _table(rows: list[dict[str, Any]], best: dict[str, Any]) -> str:
    lines = [f"{'step':>13}  {'mean return':>11}  {'95% interval':>22}  episodes  capped"]
    for row in rows:
        mean = "-" if row["mean_return"] is None else f"{row['mean_return']:.2f}"
        interval = "{:.2f} to {:.2f}".format(*row["interval"]) if row["interval"] else "-"
        line = f"{row['env_steps']:>13,}  {mean:>11}  {interval:>22}  {row['episodes']:>8}  {row['capped']:>6}"
        lines.append(line + f"  best: {row['checkpoint']}" * (row is best))
    return "\n".join(lines)
