"""PPO on the example tensor env beside rsl_rl, in turns, with the same network, batch, epochs and steps.

It needs `pip install rsl-rl-lib`, here or in the venv of --python. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from measure import ACTORLEARNER, HERE, rate, reports, spread
from peers import Failed, hovering

import actorlearner

EXAMPLE = tomllib.loads(hovering.EXAMPLE.with_suffix(".toml").read_text())
EXAMPLE |= {"env": f"{hovering.EXAMPLE}:Drones", "hidden": [64, 64], "precision": "fp32"}
LEAST_RATIO = 1.5
LEAST_RETURN = 0.98  # as a share of rsl_rl's: the seeds differ by about as much


def words(options: dict[str, Any]) -> list[str]:
    """Returns options as the flags of `actorlearner train`."""
    values = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    return [str(word) for name, each in values.items() for word in (f"--{name.replace('_', '-')}", *each)]


def ours(options: dict[str, Any], seconds: float | None = None) -> dict[str, float]:
    """Returns the speed after the first batch, and the final policy's return."""
    with tempfile.TemporaryDirectory() as run:
        each_batch = {"report_steps": options["envs_per_actor"] * options["rollout_length"], "run_dir": run}
        _output([*ACTORLEARNER, "train", "--quiet", *words(options | each_batch)], seconds)
        policy = actorlearner.load_policy(run)
        return {"speed": rate(reports(Path(run)), 0), "return": hovering.score(lambda obs: policy.predict(obs)[0])}


def rsl_rl(options: dict[str, Any], python: str, seconds: float | None = None) -> dict[str, float]:
    return json.loads(_output([python, str(HERE / "peers/with_rsl_rl.py"), json.dumps(options)], seconds))


def _output(command: list[str], seconds: float | None) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Failed("out of time") from None
    if done.returncode:
        raise Failed(done.stderr.strip().rpartition("\n")[2])
    return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="The interpreter that has rsl_rl.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--hidden", type=int, nargs="+", default=EXAMPLE["hidden"])
    parser.add_argument("--steps", type=int, default=EXAMPLE["steps"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    options = EXAMPLE | {name: getattr(arguments, name) for name in ("device", "hidden", "steps")}
    systems = {"actorlearner": ours, "rsl_rl": lambda options: rsl_rl(options, arguments.python)}
    found: dict[str, list[dict[str, float]]] = {name: [] for name in systems}
    for seed in range(arguments.seeds):
        for name in sorted(systems, reverse=seed % 2 == 0):
            try:
                found[name].append(systems[name](options | {"seed": seed}))
            except Failed as error:
                sys.exit(f"{name} failed: {error}")
            print(name, found[name][-1], file=sys.stderr)
    print("| Trainer | Steps/s | Return |\n|---|---|---|")
    for name, runs in found.items():
        print(f"| {name} | {spread([run['speed'] for run in runs])} | {spread([run['return'] for run in runs], 1)} |")
    ratios = [mine["speed"] / theirs["speed"] for mine, theirs in zip(*found.values(), strict=True)]
    print(f"ours over rsl_rl: {spread(ratios, 2)}")
    mine, theirs = (statistics.median(run["return"] for run in runs) for runs in found.values())
    return int(statistics.median(ratios) < LEAST_RATIO or mine < LEAST_RETURN * theirs)


if __name__ == "__main__":
    sys.exit(main())
