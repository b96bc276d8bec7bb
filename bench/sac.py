"""Measures SAC: `speed` beside the compiled trainers, `slow-env` beside Stable-Baselines3, and the `scores`.

Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import peers
import trials
from measure import ACTORLEARNER, HERE, spread

PEERS = {
    peer.name: replace(peer, script=peer.script.replace("with_", "sac_with_"))
    for peer in (peers.REJAX, peers.RLTOOLS, peers.SB3)
}
# The peers' work: plain SAC on one Python env, with an update of every network for each step.
PLAIN = (
    "--env Pendulum-v1 --no-critic-layer-norm --n-step 1 --policy-delay 1 --updates-per-step 1 --replay-start 256 "
    "--pessimism 1 --held-noise-steps 0 --rollout-length 64 --precision fp32 --steps 1G --report-seconds 0.5"
)
# Our flags, and the least ratio to the best peer.
SPEEDS = {
    "small": (f"{PLAIN} --hidden 64 64 --minibatch-size 100", 2),
    "usual": (f"{PLAIN} --hidden 256 256 --minibatch-size 256", 2),
}
SPEED_PEERS = ["rejax", "rltools"]
SLOW_ENVS = 8
SLOW = f"--env slow_pendulum:make --actors {SLOW_ENVS} --stop-at-return -200"
SLOW_TURNS = [("actorlearner", SLOW_ENVS), ("sb3", 1), ("sb3", SLOW_ENVS)]
# The words of a run, its seeds, how their scores are summed up, and the target for that.
SCORES = {
    "pendulum": ("--env Pendulum-v1 --algo sac --steps 10k --test-episodes 100", 5, min, -200),
    "mountain-car": ("--env MountainCarContinuous-v0 --algo sac --steps 30k --test-episodes 20", 3, min, 85),
    "reacher": ("--env Reacher-v5 --algo sac --steps 30k --test-episodes 100", 3, statistics.mean, -6),
    **{
        f"{env.lower()}-defaults": (f"--env {env}-v5 --algo sac --test-episodes 10", 3, statistics.mean, target)
        for env, target in (("HalfCheetah", 7500), ("Hopper", 2500), ("Walker2d", 3000))
    },
    "hopper": ("hopper-sac --test-episodes 10", 3, statistics.median, 2000),
    "halfcheetah": ("halfcheetah-sac --test-episodes 10", 3, statistics.median, 6000),
}


def launch(system: str, flags: str, venvs: Path, **trial: object) -> AbstractContextManager[trials.Process]:
    if system in PEERS:
        PEERS[system].install(venvs.resolve())
        return trials.launch(PEERS[system].command(venvs.resolve()), peers.environment(DEVICE="cpu", **trial))
    words = f"train --algo sac {flags} --device cpu --seed {trial['SEED']} --quiet --run-dir run"
    return trials.launch([*ACTORLEARNER, *words.split()], trials.importing(HERE.parent))


def speed(arguments: argparse.Namespace) -> bool:
    found = defaultdict(list)
    systems = ["actorlearner", *arguments.peers]
    speeds = {name: SPEEDS[name] for name in arguments.sizes}
    for seed in range(arguments.seeds or 3):
        for name, (flags, _) in speeds.items():
            for system in systems:
                with launch(system, flags, arguments.venvs, WORKLOAD=name, ENVS=1, SEED=seed) as process:
                    found[name, system].append(trials.speed(process, 1, 4, weigh=False)["speed"])
                print(name, system, round(found[name, system][-1]), file=sys.stderr)
    print(f"| Steps/s | {' | '.join(systems)} | Ratio | Target |", "|---" * (len(systems) + 3) + "|", sep="\n")
    met = True
    for name, (_, target) in speeds.items():
        ours, *others = (statistics.median(found[name, system]) for system in systems)
        print(
            "",
            name,
            *(spread(found[name, each]) for each in systems),
            f"{ours / max(others):.2f}",
            target,
            "",
            sep=" | ",
        )
        met &= ours >= target * max(others)
    return met


def slow_env(arguments: argparse.Namespace) -> bool:
    found = defaultdict(list)
    for seed in range(arguments.seeds or 3):
        for system, envs in SLOW_TURNS:
            with launch(system, SLOW, arguments.venvs, WORKLOAD="slow", ENVS=envs, SEED=seed) as process:
                found[system, envs].append(trials.time_to_solve(process, 600)["seconds"])
            print(system, envs, round(found[system, envs][-1]), file=sys.stderr)
    print("| System | Envs | Seconds to -200 |", "|---|---|---|", sep="\n")
    for (system, envs), seconds in found.items():
        print(f"| {system} | {envs} | {spread(seconds)} |")
    return statistics.median(found[SLOW_TURNS[0]]) <= statistics.median(found[SLOW_TURNS[1]]) / 4


def score(name: str, seed: int, arguments: argparse.Namespace) -> float:
    """Returns the final test's mean return. A run that is in --out already goes on from its checkpoint."""
    run, threads = arguments.out / f"{name}-{seed}", "--threads 1" * (arguments.jobs > 1)
    if not ((summary := run / "summary.json").exists() and "test" in json.loads(summary.read_text())):
        words = f"train {SCORES[name][0]} {threads} --seed {seed} --resume-if-exists --save-replay --quiet"
        subprocess.run([*ACTORLEARNER, *words.split(), "--run-dir", run], check=True)
    return json.loads(summary.read_text())["test"]["mean_return"]


def scores(arguments: argparse.Namespace) -> bool:
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = {
            name: [pool.submit(score, name, seed, arguments) for seed in range(arguments.seeds or SCORES[name][1])]
            for name in arguments.tasks
        }
    print("| Task | Return | Target |", "|---|---|---|", sep="\n")
    met = True
    for name, each in jobs.items():
        returns, (*_, summed_up, target) = [job.result() for job in each], SCORES[name]
        print(f"| {name} | {spread(returns)} | {target:,} |")
        met &= summed_up(returns) >= target
    return met


def main() -> int:
    measures = {"speed": speed, "slow-env": slow_env, "scores": scores}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measure", choices=measures)
    add("--seeds", type=int, help="Runs of each kind. Default: 3, and 5 for Pendulum's score.")
    add("--venvs", type=Path, default=Path("runs/peers"), help="Where the peers are installed.")
    add("--sizes", nargs="+", choices=SPEEDS, default=list(SPEEDS), help="Of the speeds: layers of 64, or of 256.")
    add("--peers", nargs="+", choices=SPEED_PEERS, default=SPEED_PEERS, help="Of the speeds.")
    add("--tasks", nargs="+", choices=SCORES, default=list(SCORES), help="Of the scores.")
    add("--jobs", type=int, default=1, help="Runs at once, for the scores.")
    add("--out", type=Path, default=Path("runs/sac"), help="Where the scores' runs are kept.")
    arguments = parser.parse_args()
    return int(not measures[arguments.measure](arguments))


if __name__ == "__main__":
    sys.exit(main())
