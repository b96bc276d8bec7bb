"""Searches for ten minutes on the suite's weakest tasks, and holds the result to the defaults on unseen seeds."""

import argparse
from pathlib import Path

from suite_tasks import TASKS

import actorlearner

UNSEEN = 5000  # the first seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["DeepSea-10", "Umbrella", "Hopper"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seeds", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/searches"))
    arguments = parser.parse_args()
    print("| Task | Trials | Its verdict | The defaults | `best.toml` |", "|---" * 5 + "|", sep="\n")
    for name in arguments.tasks:
        task, folder = TASKS[name], arguments.out / name
        common = {"env": task.env, "steps": task.steps, "quiet": True}
        found = actorlearner.search(**common, max_seconds=arguments.seconds, run_dir=folder / "search")
        cells = []
        for label, source in (("defaults", None), ("best", found.run_dir / "best.toml")):
            fresh = {"seeds": arguments.seeds, "seed": UNSEEN, "test_episodes": min(task.episodes, 500)}
            runs = actorlearner.train(source, **common, **fresh, run_dir=folder / label)
            cells.append(f"{runs.mean_return:.4g} ({min(runs.seeds.values()):.4g} to {max(runs.seeds.values()):.4g})")
        verdict = "A clear winner" if found.beats_defaults else "Nothing is clearly better"
        print(f"| {name} | {found.trials} | {verdict} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
