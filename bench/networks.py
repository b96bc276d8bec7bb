"""PPO's speed with memory, sets, grids and the user's own code, beside --no-fast and beside its stage ceiling.

All rows do the same work, in fp32: 16 envs x 64 steps, and 4 epochs of 256. The runs take turns, so that a busy spell
of the machine falls on all. Exits 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

from measure import HERE, spread, steps_per_second

WORK = "--algo ppo --actors 1 --envs-per-actor 16 --rollout-length 64 --epochs 4 --minibatch-size 256"
WORK += " --device cpu --precision fp32 --novelty 0"
CARTPOLE = ["--env", "CartPole-v1"]
CASES = HERE / "network_cases.py"
AUXILIARY = f"{HERE.parent / 'examples' / 'auxiliary_loss.py'}:PredictsRewards"
PLAIN = "mlp"


class Row(NamedTuple):
    flags: list[str]
    speedup: float | None = None  # the target, over --no-fast
    of_plain: float | None = None  # the target, as a fraction of plain PPO's speed


ROWS = {
    PLAIN: Row(CARTPOLE),
    "gru-96": Row([*CARTPOLE, "--core", "gru", "--core-size", "96"], 8),
    "gru-128": Row([*CARTPOLE, "--core", "gru", "--core-size", "128"], 8),
    "lstm-128": Row([*CARTPOLE, "--core", "lstm", "--core-size", "128"], 5),
    "sequence": Row(["--env", f"{CASES}:Crowd", "--max-entities", "20"], 4),
    "minatar": Row(["--env", "MinAtar/Breakout-v1"], 2),
    "minigrid": Row(["--env", "minigrid:MiniGrid-DoorKey-5x5-v0"]),
    "auxiliary-loss": Row([*CARTPOLE, "--algo", AUXILIARY], 2.5),
    "own-rewards": Row([*CARTPOLE, "--algo", f"{CASES}:OwnRewards"], of_plain=0.9),
}


def ceiling(words: list[str]) -> float:
    command = [sys.executable, str(HERE / "stages.py"), *words, "--steps", "1G"]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])["ceiling"]


def ratio(ours: list[float], theirs: list[float]) -> float:
    """The median over the rounds."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="Of each run, after two of warm-up.")
    arguments = parser.parse_args()
    needs_plain = any(ROWS[name].of_plain for name in arguments.rows)
    names = [name for name in ROWS if name in arguments.rows or (needs_plain and name == PLAIN)]

    ours, plain, ceilings = (defaultdict[str, list[float]](list) for _ in range(3))
    for _ in range(arguments.rounds):
        for name in names:
            words = [*WORK.split(), *ROWS[name].flags]
            ours[name].append(steps_per_second(words, 2, arguments.seconds))
            plain[name].append(steps_per_second([*words, "--no-fast"], 2, arguments.seconds))
            ceilings[name].append(ceiling(words))

    print("| PPO with | Steps/s | With `--no-fast` | Speed-up | Of the stage ceiling | Target |")
    print("|---|---|---|---|---|---|")
    missed = False
    for name in names:
        row = ROWS[name]
        speedup = ratio(ours[name], plain[name])
        target = ""
        if row.speedup:
            target = f"{row.speedup:g}x"
            missed |= speedup < row.speedup
        if row.of_plain:
            of_plain = ratio(ours[name], ours[PLAIN])
            target = f"{row.of_plain:.0%} of plain PPO; it has {of_plain:.0%}"
            missed |= of_plain < row.of_plain
        rates = f"{spread(ours[name])} | {spread(plain[name])}"
        print(f"| {name} | {rates} | {speedup:.1f}x | {ratio(ours[name], ceilings[name]):.0%} | {target} |")
    sys.exit(missed)


if __name__ == "__main__":
    main()
