"""Runs each workload alone and three at once. Exits 1 if the three, summed, make under 0.9 of the one.

The run that is alone is also timed with torch's threads spinning as they do by default, which must be no faster.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from measure import ACTORLEARNER, HERE, reports, spread

from actorlearner.processes.hardware import cpus

WORKLOADS = {
    "mlp": "--env CartPole-v1 --algo ppo",
    "minatar": "--env MinAtar/Breakout-v1 --algo ppo",
    "gru": "--env CartPole-v1 --algo ppo --core gru",
    "torch": f"--env MinAtar/Breakout-v1 --algo ppo --no-fast --threads {cpus()}",
    "own": f"--env Pendulum-v1 --algo ppo --encoder {HERE / 'peers' / 'encoder.py'}:encoder --threads {cpus()}",
    "pong": "--env ALE/Pong-v5 --algo ppo",
}
SPINNING = {"GOMP_SPINCOUNT": "300000"}  # GNU OpenMP's default
TARGET = 0.9


def at_once(count: int, flags: str, seconds: float, variables: dict[str, str]) -> tuple[float, float]:
    """Returns the runs' summed steps a second while all are training, and the longest that one takes over SIGTERM."""
    plain = {name: value for name, value in os.environ.items() if name not in ("OMP_WAIT_POLICY", *SPINNING)}
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(count)]
        runs = []
        for seed, folder in enumerate(folders):
            words = f"train {flags} --steps 1G --report-seconds 0.5 --quiet --seed {seed} --run-dir {folder}".split()
            run = subprocess.Popen([*ACTORLEARNER, *words], env=plain | variables, stderr=subprocess.DEVNULL)
            runs.append(stack.enter_context(run))
            stack.callback(run.kill)

        def updates_after(earlier: list[dict[str, float]]) -> list[dict[str, float]]:
            """Waits until each run has learned from more steps, and returns the last report that shows a gain."""
            while True:
                if any(run.poll() is not None for run in runs):
                    sys.exit(f"a run has failed: actorlearner train {flags}")
                newest = [max(reports(folder) or earlier, key=lambda row: row["env_steps"]) for folder in folders]
                if all(new["env_steps"] > old["env_steps"] for new, old in zip(newest, earlier, strict=True)):
                    return newest
                time.sleep(0.25)

        first = updates_after(updates_after(updates_after([{"env_steps": 0}] * count)))
        time.sleep(seconds)
        last = updates_after(first)
        signalled = time.monotonic()
        for run in runs:
            run.terminate()
        for run in runs:
            run.wait()
        pairs = zip(first, last, strict=True)
        rate = sum((new["env_steps"] - old["env_steps"]) / (new["seconds"] - old["seconds"]) for old, new in pairs)
        return rate, time.monotonic() - signalled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Steps/s | Alone, spinning | Alone | Three, summed | Of one alone | Seconds to end on SIGTERM |")
    print("|---" * 6 + "|")
    met = True
    for name in arguments.workloads:
        rounds = []
        for _ in range(arguments.rounds):
            spinning, _ = at_once(1, WORKLOADS[name], arguments.seconds, SPINNING)
            alone, _ = at_once(1, WORKLOADS[name], arguments.seconds, {})
            rounds.append((spinning, alone, *at_once(3, WORKLOADS[name], arguments.seconds, {})))
        *rates, endings = zip(*rounds, strict=True)
        ratio = statistics.median(three / alone for _, alone, three, _ in rounds)
        print("", name, *map(spread, rates), f"{ratio:.2f}", f"{max(endings):.1f}", "", sep=" | ", flush=True)
        met &= ratio >= TARGET
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
