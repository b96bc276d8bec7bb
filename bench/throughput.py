"""Steps per second beside Stable-Baselines3 on EnvPool, with equal layers, batch size and passes over the data.

The two take turns, so that a busy spell of the machine falls on both. Exits 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys

from measure import HERE, spread, steps_per_second

# Our flags, the seconds of warm-up and of measuring, and the least ratio.
WORKLOADS = {
    "cartpole": ("--env CartPole-v1 --actors 1 --envs-per-actor 256 --rollout-length 16 --batch-rollouts 1", 2, 8, 4),
    "pong": ("--env ALE/Pong-v5 --actors 2 --envs-per-actor 16 --rollout-length 16 --batch-rollouts 1", 4, 16, 2),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments, missed = parser.parse_args(), False
    print(
        "| Workload | actorlearner | Stable-Baselines3 on EnvPool | Ratio | Target |\n|---|---|---|---|---|", flush=True
    )
    for name in arguments.workloads:
        (flags, warm_up, seconds, target), ours, theirs = WORKLOADS[name], [], []
        for _ in range(arguments.rounds):
            ours.append(steps_per_second([*flags.split(), "--device", arguments.device], warm_up, seconds))
            peer = [sys.executable, HERE / "sb3_peer.py", name, str(warm_up), str(seconds), arguments.device]
            theirs.append(float(subprocess.check_output(peer).split()[-1]))
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        missed |= statistics.median(ratios) < target
        print(f"| {name} | {spread(ours)} | {spread(theirs)} | {spread(ratios, 1)} | {target} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
