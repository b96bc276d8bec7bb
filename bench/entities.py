"""PPO's speed on a pick among 10, 100 and 1,000 entities, with just enough room and with room for 1,000."""

import argparse

from measure import HERE, steps_per_second

WORK = "--algo ppo --actors 1 --envs-per-actor 16 --rollout-length 64 --epochs 4 --minibatch-size 256"
WORK += " --device cpu --precision fp32 --novelty 0 --picks observation"
COUNTS = (10, 100, 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="Of each run, after two of warm-up.")
    seconds = parser.parse_args().seconds
    print(f"| Entities | Steps/s, with no padding | Padded to {COUNTS[-1]:,} |", "|---|---|---|", sep="\n")
    for count in COUNTS:
        rates = []
        for room in dict.fromkeys((count, COUNTS[-1])):
            words = [*WORK.split(), "--env", f"{HERE / 'network_cases.py'}:Queue", "--max-entities", str(room)]
            words += ["--env-kwargs", f"count={count}", f"room={room}"]
            rates.append(steps_per_second(words, 2, seconds * (1 + count / 200)))  # to see several batches
        print(f"| {count:,} | {rates[0]:,.0f} | {rates[-1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
