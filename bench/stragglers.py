"""DD-PPO on two ranks, one with an env ten times slower, with and without the cut-off. Exits 1 below 1.5x."""

import statistics
import sys

from measure import HERE, spread, steps_per_second


def main() -> int:
    words = ["ddppo", "--env", f"{HERE / 'sleepy.py'}:Sleepy", "--env-kwargs", "seconds=0.002", "factor=10"]
    rounds = [[steps_per_second([*words, *more], 1, 8) for more in ([], ["--cutoff-share", "1"])] for _ in range(3)]
    (cut, whole), ratios = zip(*rounds, strict=True), [cut / whole for cut, whole in rounds]
    print(f"steps/s with the cut-off {spread(cut)}, without {spread(whole)}; ratio {spread(ratios, 2)}")
    return int(statistics.median(ratios) < 1.5)


if __name__ == "__main__":
    sys.exit(main())
