"""Trains SAC on Hopper from 20 episodes of a middling policy, for a third of the steps that it gets from scratch."""

import argparse
from pathlib import Path

import actorlearner


def stop_if_middling(report, run):
    """Stops between a third and a half of what SAC reaches."""
    return not 1000 < actorlearner.evaluate(run.policy, episodes=4, envs=1).mean_return < 1600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[11, 12, 13], help="Tuning has not seen these.")
    parser.add_argument("--out", type=Path, default=Path("runs/teachers"))
    arguments = parser.parse_args()
    common = {"env": "Hopper-v5", "quiet": True, "resume_if_exists": True, "test_episodes": 20, "threads": 1}
    if not (demos := arguments.out / "demos").exists():
        watched = {"report_steps": 3000, "callbacks": stop_if_middling, "run_dir": arguments.out / "middling"}
        middling = actorlearner.train(**common, algo="ppo", steps=500_000, **watched)
        actorlearner.record(middling, demos, episodes=20, best=False)
    print(f"The demonstrations score {actorlearner.evaluate(arguments.out / 'middling', best=False).mean_return:,.0f}.")
    for seed in arguments.seeds:
        folder = arguments.out / f"seed-{seed}"
        run = actorlearner.train(**common, algo="sac", steps=33_000, demos=demos, seed=seed, run_dir=folder)
        print(f"Seed {seed} scores {run.summary['test']['mean_return']:,.0f}.", flush=True)


if __name__ == "__main__":
    main()
