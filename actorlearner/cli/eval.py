"""Score a run's policy or a rule, watch a policy, or film it."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from actorlearner.cli import playing
from actorlearner.cli.flags import positive
from actorlearner.runs import limits
from actorlearner.runs.console import number
from actorlearner.runs.records import ScoreSummary


class _Row(ScoreSummary):
    checkpoint: str
    env_steps: int  # 0 for a function, and for a folder of seeds


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help=playing.PLAYER)
    playing.configure(parser, "20, or 3 with --video or --render")
    add("--envs", type=positive, default=8, metavar="N", help="Envs to step at once; one if it is drawn. [8]")
    add("--against", metavar="NAME", help="Play each side of a game against random, a run folder or a function.")
    add("--all", action="store_true", help="Score every checkpoint, in a table by step that marks the best.")
    add("--render", action="store_true", help="Show the episodes in a window.")
    add("--video", type=Path, metavar="FILE", help="Write the episodes to an .mp4 or .gif file.")
    add("--json", action="store_true", help="Print one object, with episodes, mean_return, interval and returns.")


def run(arguments: Namespace) -> int:
    problems: list[str] = []
    if arguments.all and (arguments.best or arguments.render or arguments.video):
        problems.append("--all scores every checkpoint, and --best, --render and --video take one. Drop either.")
    given = playing.options_of(arguments, 3 if arguments.video or arguments.render else 20, problems)
    given["eval_envs"] = arguments.envs

    from actorlearner.tools.evaluate import players_in, score_of

    window = arguments.run if arguments.render else None
    with redirect_stdout(sys.stderr), _descriptor_redirected() if arguments.json else nullcontext():
        rows = []
        for name, step, player in players_in(arguments.run, arguments.best, arguments.all):
            score = score_of(player, given, arguments.video, window, arguments.against)
            rows.append(_Row(checkpoint=name, env_steps=step, **score.describe()))
    best = max(reversed(rows), key=lambda row: (row["episodes"] > 0, row["mean_return"] or 0))
    if arguments.json:
        table = {"checkpoints": [{**row, "best": row is best} for row in rows]} if arguments.all else {}
        print(json.dumps({**best, **table}))
    else:
        print(_table(rows, best) if arguments.all else f"{best['checkpoint']}: {score}")
        if not arguments.all and player.policy and (bounds := player.policy.record.options.get("limit")):
            print(limits.against(bounds, score.mean_info(bounds)))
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
