"""Trains DQN and SAC on sparse goal tasks, with and without hindsight. Exits 1 unless only hindsight solves them."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import ACTORLEARNER, HERE, spread

TASKS = {"dqn": ("BitFlipping", 100_000), "sac": ("Docking", 20_000)}
SEEDS = 3


def success(algo: str, hindsight: bool, seed: int) -> float:
    """The share of 100 test episodes that end at their goal, after training on the algorithm's defaults."""
    env, steps = TASKS[algo]
    with tempfile.TemporaryDirectory() as run:
        words = (
            f"--algo {algo} --steps {steps} --seed {seed} --actors 0 --threads 1 --test-episodes 100 --quiet".split()
        )
        words += ["--env", f"{HERE / 'goal_envs.py'}:{env}", "--run-dir", run, *["--hindsight"] * hindsight]
        subprocess.run([*ACTORLEARNER, "train", *words], check=True)
        return json.loads(Path(run, "summary.json").read_text())["test"]["success_rate"]


def main() -> int:
    failed = False
    with ThreadPoolExecutor(2) as pool:
        runs = {
            (algo, hindsight): [pool.submit(success, algo, hindsight, seed) for seed in range(SEEDS)]
            for algo in TASKS
            for hindsight in (True, False)
        }
        for (algo, hindsight), seeds in runs.items():
            rates = [run.result() for run in seeds]
            print(f"{algo} on {TASKS[algo][0]}, {'with' if hindsight else 'without'} hindsight: {spread(rates, 2)}")
            failed |= min(rates) < 0.9 if hindsight else max(rates) > 0.1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
