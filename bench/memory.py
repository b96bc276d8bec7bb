"""Trains on tasks that need memory, with nothing given but the env, the budget, the algorithm and `--core gru`.

Finished runs in --out are kept. Exits 1 if a seed misses its target.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from measure import ACTORLEARNER


class Task(NamedTuple):
    algo: str
    env: str  # of POPGym
    steps: int
    target: float  # for the mean return of the final test


TASKS = {
    # These targets are POPGym's published scores for PPO with a GRU, at three times the steps.
    "ppo-repeat-previous": Task("ppo", "RepeatPreviousEasy", 1_000_000, 0.89),
    "ppo-repeat-first": Task("ppo", "RepeatFirstEasy", 1_000_000, 0.86),
    "ppo-noisy-cartpole": Task("ppo", "NoisyPositionOnlyCartPoleMedium", 1_000_000, 0.69),
    "dqn-repeat-previous": Task("dqn", "RepeatPreviousEasy", 300_000, 0.8),
    "sac-pendulum": Task("sac", "PositionOnlyPendulumEasy", 40_000, 0.8),
}


def summary_of(name: str, seed: int, out: Path) -> dict:
    """Returns the summary of a finished run. One that is in `out` already goes on from its checkpoint."""
    task = TASKS[name]
    run = out / f"{name}-{seed}"
    summary = run / "summary.json"
    if not (summary.exists() and json.loads(summary.read_text()).get("test")):
        words = f"train --env popgym:popgym-{task.env}-v0 --algo {task.algo} --core gru --steps {task.steps}"
        words += f" --seed {seed} --threads 1 --test-episodes 100 --resume-if-exists --quiet"
        subprocess.run([*ACTORLEARNER, *words.split(), "--run-dir", run], check=True)
    return json.loads(summary.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13], help="Tuning has not seen these.")
    parser.add_argument("--out", type=Path, default=Path("runs/memory"))
    arguments = parser.parse_args()
    print("| Algorithm | Task | Steps | Return of each seed | Target | Seconds |", "|---" * 6 + "|", sep="\n")
    met = True
    for name in arguments.tasks:
        task = TASKS[name]
        summaries = [summary_of(name, seed, arguments.out) for seed in arguments.seeds]
        scores = [each["test"]["mean_return"] for each in summaries]
        seconds = statistics.median(each["train_seconds"] for each in summaries)
        shown = ", ".join(f"{score:.2f}" for score in scores)
        print(f"| {task.algo} | {task.env} | {task.steps:,} | {shown} | {task.target} | {seconds:.0f} |", flush=True)
        met &= min(scores) >= task.target
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
