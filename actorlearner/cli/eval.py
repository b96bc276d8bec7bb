"""Score a run's policy, watch it, or film it."""

import json
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from actorlearner.cli.flags import add_options, options_in, positive
from actorlearner.config import loading
from actorlearner.config.schema import EvalConfig, flag
from actorlearner.runs.console import number
from actorlearner.runs.records import ScoreSummary

BEST = "Take the best checkpoint, or the last. [the last, unless an earlier one is clearly better]"


class _Row(ScoreSummary):
    checkpoint: str
    env_steps: int


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    cap = EvalConfig.eval_max_episode_steps
    add("run", metavar="RUN", type=Path, help="A run folder or a checkpoint file.")
    add("--episodes", type=positive, metavar="N", help="[20, or 3 with --video or --render]")
    add("--envs", type=positive, default=8, metavar="N", help="Envs to step at once; one if it is drawn. [8]")
    add("--max-episode-steps", type=positive, metavar="N", help=f"Cut an episode off here. [the run's, or {cap}]")
    add("--stochastic", action=BooleanOptionalAction, help="Sample actions, or take the likeliest. [as predict does]")
    add("--against", metavar="NAME", help="Play each side of a game against random, a run folder or a function.")
    add("--best", action=BooleanOptionalAction, help=BEST)
    add("--all", action="store_true", help="Score every checkpoint, in a table by step that marks the best.")
    add("--render", action="store_true", help="Show the episodes in a window.")
    add("--video", type=Path, metavar="FILE", help="Write the episodes to an .mp4 or .gif file.")
    add("--json", action="store_true", help="Print one object, with episodes, mean_return, interval and returns.")
    add_options(parser, ("env", "env_backend", "env_kwargs", "wrappers", "sticky_actions", "seed"))


def run(arguments: Namespace) -> int:
    problems: list[str] = []
    given = loading.parse_all(options_in(arguments), problems, flag)
    if arguments.all and (arguments.best or arguments.render or arguments.video):
        problems.append("--all scores every checkpoint, and --best, --render and --video take one. Drop either.")
    loading.refuse(problems)
    given["eval_episodes"] = arguments.episodes or (3 if arguments.video or arguments.render else 20)
    given |= {"eval_envs": arguments.envs}
    given |= {} if arguments.stochastic is None else {"eval_stochastic": arguments.stochastic}
    given |= {"eval_max_episode_steps": arguments.max_episode_steps} if arguments.max_episode_steps else {}

    from actorlearner.tools.evaluate import checkpoints_of, score_checkpoint

    window = str(arguments.run) if arguments.render else None
    with redirect_stdout(sys.stderr), _descriptor_redirected() if arguments.json else nullcontext():
        rows = []
        for path, checkpoint in checkpoints_of(arguments.run.expanduser(), arguments.best, arguments.all):
            score = score_checkpoint(checkpoint, given, arguments.video, window, arguments.against)
            rows.append(_Row(checkpoint=str(path), env_steps=checkpoint["run"]["env_steps"], **score.describe()))
    best = max(reversed(rows), key=lambda row: (row["episodes"] > 0, row["mean_return"] or 0))
    if arguments.json:
        table = {"checkpoints": [{**row, "best": row is best} for row in rows]} if arguments.all else {}
        print(json.dumps({**best, **table}))
    else:
        print(_table(rows, best) if arguments.all else f"{best['checkpoint']}: {score}")
    return 0 if best["episodes"] or arguments.render else 1


@contextmanager
def _descriptor_redirected() -> Iterator[None]:
    """Sends to stderr what an env prints from compiled code or another process, which would spoil the JSON."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _table(rows: list[_Row], best: _Row) -> str:
    judged = any("success_rate" in row for row in rows)
    lines = [f"{'step':>13}  {'mean return':>11}  {'95% interval':>22}  episodes  capped" + "  success" * judged]
    lines[0] += "   wins  draws  losses" * ("wins" in best)
    for row in rows:
        mean = "-" if row["mean_return"] is None else number(row["mean_return"])
        interval = " to ".join(map(number, row["interval"])) if row["interval"] else "-"
        line = f"{row['env_steps']:>13,}  {mean:>11}  {interval:>22}  {row['episodes']:>8}  {row['capped']:>6}"
        line += f"  {row.get('success_rate', 0):>7.0%}" * judged
        line += f"  {row['wins']:>5}  {row['draws']:>5}  {row['losses']:>6}" if "wins" in row else ""
        lines.append(line + f"  best: {row['checkpoint']}" * (row is best))
    return "\n".join(lines)
