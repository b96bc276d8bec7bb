"""Time and peak memory at ten times the steps, the envs and the actors. Exits 1 if one grows faster than the job."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import ACTORLEARNER, megabytes

# Flags, and the most that time and memory may grow. Ten times the envs or actors get ten times the steps too.
JOBS = {
    "usual": ("--steps 500k", 1, 1),
    "10x steps": ("--steps 5M", 10, 1.1),
    "10x envs": ("--steps 5M --envs-per-actor 1280", 10, 10),
    "10x actors": ("--steps 5M --actors 10 --batch-rollouts 10", 10, 10),
}
NOISE = 1.3


def measure(flags: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        process, peak = (
            subprocess.Popen([*ACTORLEARNER, "train", "cartpole", "--quiet", *flags.split(), "--run-dir", run]),
            0.0,
        )
        while process.poll() is None:
            peak = max(peak, megabytes(process.pid))
            time.sleep(0.5)
        return json.loads(Path(run, "summary.json").read_text())["train_seconds"], peak


def main() -> int:
    found = {name: measure(flags) for name, (flags, _, _) in JOBS.items()}
    print("| Job | Seconds | Peak MB |\n|---|---|---|")
    for name, (seconds, peak) in found.items():
        print(f"| {name} | {seconds:.1f} | {peak:,.0f} |")
    seconds, peak = found["usual"]
    return int(
        any(found[name][0] > NOISE * a * seconds or found[name][1] > b * peak for name, (_, a, b) in JOBS.items())
    )


if __name__ == "__main__":
    sys.exit(main())
