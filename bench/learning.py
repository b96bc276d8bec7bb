"""Trains each task over several seeds, prints the score table and draws the curves.

Finished runs in --out are kept, so it can be stopped and started again. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ALGOS = ("impala", "appo", "ppo", "a2c", "dqn")


class Task(NamedTuple):
    words: str
    target: float | None  # for the mean over seeds of the last window of training episodes
    seeds: int = 3
    every_seed: bool = False


GROUPS = {
    "presets": {
        "cartpole": Task("cartpole", 475, seeds=10, every_seed=True),
        "pong": Task("pong --stop-at-return 18", 18, every_seed=True),
        "acrobot": Task("acrobot", -90),
        "lunarlander": Task("lunarlander", 240),
        "pendulum": Task("pendulum", -200),
        "hopper": Task("hopper", 2300),
        "breakout-dqn": Task("breakout-dqn", 9, seeds=1),
        "breakout-impala": Task("breakout-impala", 17, seeds=1),
        "breakout-appo": Task("breakout-appo", 17, seeds=1),
        "carracing": Task("carracing --steps 27k", 100, seeds=1),
    },
    # Gymnasium's own thresholds for "solved".
    "defaults": {
        f"{env.lower()}-{algo}": Task(f"--env {env}-v1 --algo {algo} --stop-at-return {goal}", goal, every_seed=True)
        for env, goal in (("CartPole", 475), ("Acrobot", -100))
        for algo in ALGOS
    },
    "envs": {
        "minigrid": Task("--env minigrid:MiniGrid-Empty-5x5-v0 --algo ppo --stop-at-return 0.9 --steps 200k", 0.9, 1),
        "popgym-gru": Task(
            "--env popgym:popgym-RepeatPreviousEasy-v0 --core gru --gamma 0.5 --stop-at-return 0.95", 0.95, 1
        ),
        "popgym-mlp": Task("--env popgym:popgym-RepeatPreviousEasy-v0 --gamma 0.5", None, 1),
        "vizdoom": Task(
            "--env vizdoom.gymnasium_wrapper:VizdoomBasic-v1 --env-kwargs frame_skip=4 --envs-per-actor 4 "
            "--transforms resize=45x60 --steps 300k --stop-at-return 70",
            70,
            1,
        ),
    },
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}


def train(name: str, seed: int, out: Path) -> Path:
    run = out / f"{name}-{seed}"
    if not finished(run):
        words = [*TASKS[name].words.split(), "--seed", str(seed), "--run-dir", str(run), "--resume-if-exists"]
        reports = ["--report-seconds", "0.2"] if name.startswith("cartpole") else []
        print(f"training {run}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "actorlearner", "train", *words, *reports, "--quiet"], check=True)
    return run


def finished(run: Path) -> bool:
    summary = run / "summary.json"
    return summary.exists() and json.loads(summary.read_text())["stop_reason"] not in ("signal", "error")


def curve(run: Path) -> tuple[list[int], list[float]]:
    rows = [row for line in (run / "metrics.jsonl").open() if "episode/return" in (row := json.loads(line))]
    return [row["env_steps"] for row in rows], [row["episode/return"] for row in rows]


def row_of(name: str, runs: list[Path]) -> tuple[str, bool]:
    task, scores = TASKS[name], [curve(run)[1][-1] for run in runs]
    summaries = [json.loads((run / "summary.json").read_text()) for run in runs]
    steps, seconds = (statistics.median(each[key] for each in summaries) for key in ("env_steps", "train_seconds"))
    met = task.target is None or (min(scores) if task.every_seed else statistics.mean(scores)) >= task.target
    spread = f" ({min(scores):.4g} to {max(scores):.4g})" if len(runs) > 1 else ""
    target = "" if task.target is None else f"{task.target:g}" + " (missed)" * (not met)
    cells = (
        name,
        len(runs),
        f"{statistics.mean(scores):.4g}{spread}",
        target,
        f"{steps / 1e6:.2f}M",
        f"{seconds / 60:.2f}",
    )
    return "| " + " | ".join(map(str, cells)) + " |", met


def draw(results: dict[str, list[Path]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    columns = min(5, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(2.9 * columns, 2.4 * rows), layout="constrained")
    for number, (name, runs) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=name)
        for run in runs:
            axes.plot(*curve(run), color="tab:blue", alpha=0.7, linewidth=1)
        if (target := TASKS[name].target) is not None:
            axes.axhline(target, color="grey", linestyle="--", linewidth=1)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
    figure.supxlabel("env steps (a line for each seed; the target is dashed)")
    figure.supylabel("mean training return")
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["presets"], help=f"Any of: {', '.join([*GROUPS, *TASKS])}.")
    parser.add_argument("--seeds", type=int, help="Default: each task's own number.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once.")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    arguments = parser.parse_args()
    names = [name for word in arguments.names for name in GROUPS.get(word, [word])]
    if unknown := set(names) - TASKS.keys():
        parser.error(f"unknown task {', '.join(unknown)}")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = {name: range(arguments.seeds or TASKS[name].seeds) for name in names}
        jobs = {name: [pool.submit(train, name, seed, arguments.out) for seed in seeds[name]] for name in names}
    results = {name: [job.result() for job in each] for name, each in jobs.items()}
    lines, met = zip(*(row_of(name, runs) for name, runs in results.items()), strict=True)
    print("| Task | Seeds | Return | Target | Steps | Minutes |", "|---|---|---|---|---|---|", *lines, sep="\n")
    draw(results, arguments.out / "curves.png")
    print(f"curves: {arguments.out / 'curves.png'}")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
