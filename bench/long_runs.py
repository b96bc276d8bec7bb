"""Trains for at least 20 times the steps that each task needs, and checks that the last policy still solves it.

Finished runs in --out are kept, so it can be stopped and started again. Exits 1 if any last policy fails.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import actorlearner

REPORTS = 100


class Task(NamedTuple):
    preset: str | None
    options: dict[str, Any]
    steps: int
    solved: float = 475
    seeds: int = 3


# With a lag of 0, inline envs learn as an actor's would, and take one core.
INLINE = {"actors": 0, "threads": 1}
CARTPOLE = {"env": "CartPole-v1"}
RANKS = ("multi-impala", "allreduce-a2c", "ddppo", "decoupled-ppo", "decoupled-ppo-shared")
TASKS = {
    "cartpole": Task("cartpole", {}, 20_000_000, seeds=10),
    "auto": Task(None, CARTPOLE, 20_000_000),
    "impala": Task(None, CARTPOLE | {"algo": "impala"}, 20_000_000),
    "appo": Task(None, CARTPOLE | {"algo": "appo"}, 2_500_000),
    "ppo": Task(None, CARTPOLE | INLINE | {"algo": "ppo"}, 2_500_000),
    "a2c": Task(None, CARTPOLE | INLINE | {"algo": "a2c"}, 2_500_000),
    "dqn": Task(None, CARTPOLE | {"algo": "dqn"}, 2_500_000),
    "sac": Task(None, {"env": "Pendulum-v1", "algo": "sac"}, 160_000, -200),
    "acrobot": Task("acrobot", INLINE | {"env_backend": "envpool"}, 2_000_000, -100),
    "pendulum": Task("pendulum", INLINE | {"env_backend": "envpool"}, 2_000_000, -200),
    **{name: Task(name, {}, 2_500_000) for name in RANKS},
}


def measured(name: str, seed: int, out: Path) -> dict[str, float]:
    """Returns the last policy's score, the lowest training return once solved, and how the speed held up."""
    task, run, saved = TASKS[name], out / f"{name}-{seed}", out / f"{name}-{seed}.json"
    if not saved.exists():
        shutil.rmtree(run, ignore_errors=True)
        rows: list[dict[str, float]] = []
        result = actorlearner.train(
            task.preset,
            callbacks=lambda row: rows.append(row | {"cpu": time.process_time()}),
            **task.options | {"steps": task.steps, "seed": seed, "run_dir": run, "quiet": True},
            report_steps=task.steps // REPORTS,
            test_episodes=0,
        )
        last = actorlearner.evaluate(actorlearner.load_policy(result, best=False), episodes=100).mean_return
        returns = (row["episode/return"] for row in rows if "episode/return" in row)
        lowest = min(dropwhile(lambda each: each < task.solved, returns), default=float("nan"))
        figures = {"last": last, "lowest": lowest, "speed": slowest_share(rows)}
        saved.write_text(json.dumps(figures))
        print(name, seed, figures, file=sys.stderr, flush=True)
    return json.loads(saved.read_text())


def slowest_share(rows: list[dict[str, float]]) -> float:
    """Returns the speed of the run's slowest tenth over its median one's, by the learner's CPU time."""
    marks = rows[:-1][:: len(rows) // 10]
    rates = [(b["env_steps"] - a["env_steps"]) / (b["cpu"] - a["cpu"]) for a, b in pairwise(marks)]
    return min(rates) / statistics.median(rates)


def row_of(name: str, runs: list[dict[str, float]]) -> tuple[str, bool]:
    task = TASKS[name]
    last, lowest, speed = ([run[key] for run in runs] for key in ("last", "lowest", "speed"))
    solved = sum(score >= task.solved for score in last)
    cells = f"{task.steps / 1e6:g}M", f"{solved} of {len(runs)}", f"{min(last):.0f}", f"{min(lowest):.0f}"
    return f"| {name} | {' | '.join(cells)} | {min(speed):.2f} |", solved == len(runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS), help=f"Any of: {', '.join(TASKS)}.")
    parser.add_argument("--seeds", type=int, help="Default: each task's own number.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once.")
    parser.add_argument("--out", type=Path, default=Path("runs/long"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - TASKS.keys():
        parser.error(f"unknown task {', '.join(unknown)}")
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        seeds = {name: range(arguments.seeds or TASKS[name].seeds) for name in arguments.names}
        jobs = {name: [pool.submit(measured, name, seed, arguments.out) for seed in seeds[name]] for name in seeds}
    lines, met = zip(*(row_of(name, [job.result() for job in each]) for name, each in jobs.items()), strict=True)
    header = "| Task | Steps | Still solved | Worst last policy | Lowest once solved | Slowest tenth |"
    print(header, "|---" * 6 + "|", *lines, sep="\n")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
