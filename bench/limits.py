"""Trains under --limit on the defaults, and scores the policies that the runs give on episodes of their own.

Exits 1 unless every seed is within 5% of its limits and, where the best return is known, has 90% of that.
"""

import argparse
import sys
from pathlib import Path

import limit_tasks

import actorlearner

ROWS = {
    f"{task}-{algo}": (task, algo, 30_000 if algo == "sac" else 300_000)
    for task in ("Offers", "Lottery", "Throttles")
    for algo in ("ppo", "appo", "impala", "sac")[: 3 + (task == "Throttles")]
}
ROBOT = {"SlowHopper-ppo": ("SlowHopper", "ppo", 1_000_000)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"Any of: {', '.join(ROWS | ROBOT)}.")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=11, help="Tuning has not seen those from 11 on.")
    parser.add_argument("--out", type=Path, default=Path("runs/limits"))
    arguments = parser.parse_args()
    print("| Task | Algorithm | Steps | Return, of the best | Highest cost, of its limit |", "|---" * 5 + "|", sep="\n")
    met = True
    for row in arguments.rows:
        name, algo, steps = (ROWS | ROBOT)[row]
        task = getattr(limit_tasks, name)
        seeds = {"seeds": arguments.seeds, "seed": arguments.first_seed, "test_episodes": 1, "quiet": True}
        runs = actorlearner.train(
            env=task, limit=task.limit, algo=algo, steps=steps, run_dir=arguments.out / row, **seeds
        )
        episodes = 50 if row in ROBOT else 2000
        scores = [actorlearner.evaluate(runs.run_dir / f"seed-{seed}", episodes=episodes) for seed in runs.seeds]
        returns = [score.mean_return / task.best for score in scores]
        costs = [max(x / task.limit[key] for key, x in score.mean_info(task.limit).items()) for score in scores]
        shown = (", ".join(f"{share:.0%}" for share in shares) for shares in (returns, costs))
        print(f"| {name} | {algo} | {steps:,} | {' | '.join(shown)} |", flush=True)
        met &= max(costs) <= 1.05 and (min(returns) >= 0.9 or row in ROBOT)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
