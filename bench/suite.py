"""Trains on the learning suite, given only each env and its budget, prints the scores and draws the README's chart.

Finished runs in --out are kept, so it can be stopped and started again. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
from suite_tasks import SET_ASIDE, STRUCTURED, TASKS, TUNED, Task, legal_actions, make, mean_return, random_return

import actorlearner
from actorlearner.errors import UsageError

DEFAULT, PEER, RANDOM = "auto", "sb3", "random"
NAMED = ("appo", "impala", "a2c", "dqn", "sac")  # at these budgets the default is PPO
GROUPS = {"Tuned": TUNED, "Set aside": SET_ASIDE, "With structure": STRUCTURED}
LEAST_MEAN, LEAST_TASK, LEAST_NAMED_MEAN, MOST_TIME = 0.9, 0.6, 0.75, 0.2


def train(task: Task, algo: str, seed: int, folder: str) -> Callable[[], float]:
    """Returns a function that scores the policy as a user would: by `load_policy` and `predict`, in a plain loop."""
    given = {"core": "gru" if task.memory else "none", "picks": task.picks}
    actorlearner.train(env=task.env, steps=task.steps, algo=algo, seed=seed, run_dir=folder, quiet=True, **given)
    policy, state = actorlearner.load_policy(folder), None

    def player(observation: Any, info: dict, env: gym.Env, first: bool) -> Any:
        nonlocal state
        action, state = policy.predict(observation, state, first, action_masks=legal_actions(info, env))
        return action

    return lambda: mean_return(task, make(task), player)


def measure(system: str, name: str, seed: int, out: Path) -> None:
    """Saves one run's return and times, or the reason why the algorithm does not take the task."""
    if (path := out / f"{system}-{name}-{seed}.json").exists() or (system == PEER and name in STRUCTURED):
        return
    task, start, cpu_start = TASKS[name], time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        try:
            if system == RANDOM:
                score = lambda: random_return(task)  # noqa: E731
            elif system == PEER:
                from peers import suite_with_sb3

                score = suite_with_sb3.train(task, seed)
            else:
                score = train(task, system, seed, folder)
            result: dict = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
            result["return"] = score()
        except UsageError as error:
            if system not in ("dqn", "sac"):
                raise
            result = {"refused": str(error)}
    path.write_text(json.dumps(result))
    print(system, name, seed, result, file=sys.stderr, flush=True)


class Results:
    def __init__(self, out: Path) -> None:
        self._out = out

    def runs(self, system: str, name: str) -> list[dict[str, float]]:
        saved = (json.loads(path.read_text()) for path in sorted(self._out.glob(f"{system}-{name}-[0-9]*.json")))
        return [run for run in saved if "return" in run]

    def scores(self, system: str, name: str) -> list[float]:
        """Returns each seed's score: 0 at random play and 1 at the reference, and never beyond either."""
        zero, one = self.runs(RANDOM, name)[0]["return"], TASKS[name].reference
        return [min(max((run["return"] - zero) / (one - zero), 0), 1) for run in self.runs(system, name)]

    def mean(self, system: str, names: Sequence[str]) -> float:
        means = [statistics.mean(scores) for name in names if (scores := self.scores(system, name))]
        return statistics.mean(means) if means else math.nan

    def seconds(self, system: str, names: Sequence[str]) -> float:
        """Returns the time of each task's first seed. The peer's one thread is timed by its CPU, which flatters it."""
        key = "cpu_seconds" if system == PEER else "seconds"
        shared = [name for name in names if name not in STRUCTURED]
        return sum(runs[0][key] if (runs := self.runs(system, name)) else math.nan for name in shared) or math.nan


def tables(results: Results, names: Sequence[str]) -> str:
    systems, lines = (DEFAULT, PEER, *NAMED), []
    for title, group in GROUPS.items():
        head = [title, "Steps", "Reference", "The default", "SB3", *(f"`{algo}`" for algo in NAMED)]
        rows = [head, ["---"] * len(head)]
        for name in (chosen := [name for name in names if name in group]):
            scores = [f"{results.mean(system, [name]):.2f}" for system in systems]
            if len(seeds := results.scores(DEFAULT, name)) > 1 and max(seeds) - min(seeds) >= 0.1:
                scores[0] += f" ({min(seeds):.2f} to {max(seeds):.2f})"
            rows.append([name, f"{group[name].steps // 1000}k", f"{group[name].reference:g}", *scores])
        rows.append(["**Mean**", "", "", *(f"**{results.mean(system, chosen):.2f}**" for system in systems)])
        lines += [f"| {' | '.join(row)} |".replace("**nan**", "").replace("nan", "") for row in rows] + [""]
    ours, theirs = (results.seconds(system, names) for system in (DEFAULT, PEER))
    return "\n".join([*lines, f"One seed takes {ours:,.0f} seconds, and {theirs:,.0f} with Stable-Baselines3."])


def misses(results: Results, names: Sequence[str]) -> list[str]:
    floors = {f"the default on {name}": (results.mean(DEFAULT, [name]), LEAST_TASK) for name in names}
    for title, group in GROUPS.items():
        floors[f"the default, {title.lower()}"] = results.mean(DEFAULT, [x for x in names if x in group]), LEAST_MEAN
    floors |= {algo: (results.mean(algo, names), LEAST_NAMED_MEAN) for algo in NAMED}
    found = [f"{what}: {value:.2f}, under {least}" for what, (value, least) in floors.items() if value < least]
    ratio = results.seconds(DEFAULT, names) / results.seconds(PEER, names)
    return found + [f"the time: {ratio:.2f} of the peer's, over {MOST_TIME}"] * (ratio > MOST_TIME)


def draw(results: Results, names: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in names if name not in STRUCTURED]
    groups = {title: chosen for title, group in GROUPS.items() if (chosen := [x for x in names if x in group])}
    if not groups:
        return
    heights = [len(chosen) + 1 for chosen in groups.values()]
    chart = Figure(figsize=(8, 0.22 * sum(heights) + 1.5), dpi=150, layout="constrained")
    grid = chart.subplots(len(groups), squeeze=False, height_ratios=heights, sharex=True)
    systems = {DEFAULT: ("actorlearner", "#1f6feb", -0.2), PEER: ("Stable-Baselines3's PPO", "#b6bec8", 0.2)}
    for axes, (title, chosen) in zip(grid.flat, groups.items(), strict=True):
        for system, (label, colour, shift) in systems.items():
            values = [results.mean(system, chosen), *(results.mean(system, [name]) for name in chosen)]
            bars = axes.barh([row + shift for row in range(len(values))], values, 0.4, color=colour, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=3, size=6)
        axes.set_yticks(range(len(chosen) + 1), ["Mean", *chosen], size=9)[0].label1.set_weight("bold")
        axes.set(xlim=(0, 1.06), ylim=(len(chosen) + 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{title}: {len(chosen)} tasks", loc="left", size=10, weight="bold")
    chart.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    chart.supxlabel("Score on default settings: 0 is random play, and 1 the optimum or a tuned reference", size=9)
    chart.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TASKS), help=f"Any of: {', '.join(TASKS)}.")
    parser.add_argument("--systems", nargs="*", default=[DEFAULT, PEER], choices=[DEFAULT, PEER, *NAMED])
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), help="Of the default; others have one.")
    parser.add_argument("--first-seed", type=int, default=100, help="The defaults were tuned on seeds below this.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once. Times hold only for 1.")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    arguments = parser.parse_args()
    names, out = arguments.names, arguments.out
    if unknown := set(names) - TASKS.keys():
        parser.error(f"unknown task {', '.join(unknown)}")
    out.mkdir(parents=True, exist_ok=True)
    seeds = {system: arguments.seeds if system == DEFAULT else 1 for system in (RANDOM, *arguments.systems)}
    first = arguments.first_seed
    runs = [(system, name, first + k, out) for system in seeds for k in range(seeds[system]) for name in names]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(measure, *run) for run in runs]:
            job.result()
    results = Results(out)
    missed = misses(results, names)
    print(tables(results, names), *(f"Missed: {each}" for each in missed), sep="\n")
    draw(results, names, out / "suite.png")
    print(f"chart: {out / 'suite.png'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
