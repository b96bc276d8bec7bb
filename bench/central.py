"""Central inference against inference in the actors, in turns. Exits 1 if a target is missed.

`slow` has 32 actors, a simulator that takes 20 ms a step, and a large MLP. Further words go to `actorlearner train`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from measure import ACTORLEARNER, HERE, rate, reports, spread

SLOW = "--actors 32 --envs-per-actor 2 --batch-rollouts 16 --hidden 2048 2048 2048 --activation relu --lr 1e-4"
SLOW += " --algo impala"
# Each has its words, and the least ratio of central to local inference.
WORKLOADS = {
    "slow": (["--env", f"{HERE / 'sleepy.py'}:Sleepy", "--env-kwargs", "seconds=0.02", *SLOW.split()], 1.3),
    "pong": (["pong"], 0.8),
}
MOST_MEGABYTES = 60  # of an actor with central inference, in `slow`
WARM_UP = 3.0


class Trial(NamedTuple):
    steps_per_second: float
    actor_megabytes: float  # PSS, of the largest actor
    last_report: dict[str, float]


def trial(words: Sequence[str], seconds: float) -> Trial:
    """Times a run from a little after all of its actors have joined."""
    with tempfile.TemporaryDirectory() as folder:
        run, limits = Path(folder), "--steps 1G --report-seconds 0.5 --quiet --run-dir"
        with subprocess.Popen([*ACTORLEARNER, "train", *words, *limits.split(), folder]) as learner:
            try:
                while (
                    not (rows := _with_all_actors(run)) or rows[-1]["seconds"] < rows[0]["seconds"] + WARM_UP + seconds
                ):
                    if learner.poll() is not None:
                        sys.exit(f"the run ended with status {learner.returncode}")
                    time.sleep(0.5)
                megabytes = max(psutil.Process(pid).memory_full_info().pss for pid in _actors(run)) / 1e6
            finally:
                learner.terminate()
    return Trial(rate(rows, rows[0]["seconds"] + WARM_UP), megabytes, rows[-1])


def compare(words: Sequence[str], seconds: float, rounds: int) -> dict[str, list[Trial]]:
    """Returns the trials of each value of --inference."""
    trials: dict[str, list[Trial]] = {"actor": [], "central": []}
    for number in range(rounds):
        for mode in sorted(trials, reverse=number % 2 == 1):
            trials[mode].append(trial([*words, "--inference", mode], seconds))
    return trials


def _actors(run: Path) -> list[int]:
    return json.loads((run / "processes.json").read_text())["actors"]


def _with_all_actors(run: Path) -> list[dict[str, float]]:
    rows = reports(run)
    count = len(_actors(run)) if rows else 0
    return [row for row in rows if row["actors"] >= count > 0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, more = parser.parse_known_args()
    words, target = WORKLOADS[arguments.workload]
    trials = compare([*words, *more], arguments.seconds, arguments.rounds)
    print("| Inference | Steps/s | An actor's MB | Policy lag |\n|---|---|---|---|")
    for mode, each in trials.items():
        speeds, sizes, lasts = zip(*each, strict=True)
        lag = statistics.median(last.get("policy_lag/mean", 0) for last in lasts)
        print(f"| {mode} | {spread(speeds)} | {max(sizes):.0f} | {lag:.1f} |")
    ratios = [ours.steps_per_second / local.steps_per_second for local, ours in zip(*trials.values(), strict=True)]
    print(f"central over local: {spread(ratios, 2)}")
    heavy = arguments.workload == "slow" and max(each.actor_megabytes for each in trials["central"]) >= MOST_MEGABYTES
    return int(statistics.median(ratios) < target or heavy)


if __name__ == "__main__":
    sys.exit(main())
