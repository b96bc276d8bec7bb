"""Times one action of a 64-64 policy in C and in onnxruntime, and one decision of a simulator that owns its loop."""

import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from gymnasium import spaces

import actorlearner

CALLS = 20_000
MAIN = f"""
#include <stdio.h>
#include <time.h>
#include "policy.h"

int main(void) {{
    float observation[3] = {{0.5f, 0.5f, 0}}, action;
    clock_t start = clock();
    for (int i = 0; i < {CALLS}; i++) {{
        if (policy_act(observation, 0, &action)) return 1;
        observation[2] = action;
    }}
    printf("%f", (double)(clock() - start) / CLOCKS_PER_SEC);
}}
"""


def endless(decide, seed):
    while True:
        decide(0, 0.0)


def main() -> None:
    policy = actorlearner.make_policy(env="Pendulum-v1", algo="ppo", hidden=[64, 64], activation="tanh")
    env = actorlearner.envs.from_loop(endless, spaces.Discrete(1), spaces.Discrete(1))
    env.reset()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        actorlearner.export(policy, folder / "policy.c")
        (folder / "main.c").write_text(MAIN)
        subprocess.run(["cc", "-O2", "main.c", "policy.c", "-o", "timed", "-lm"], cwd=folder, check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(actorlearner.export(policy, folder / "policy.onnx"), options)
        given = {"observation": np.zeros((1, 3), np.float32)}
        ways = {
            "C, by cc -O2": lambda: float(subprocess.check_output([folder / "timed"])),
            "onnxruntime, from Python": lambda: timeit.timeit(lambda: session.run(None, given), number=CALLS),
            "A step of from_loop": lambda: timeit.timeit(lambda: env.step(0), number=CALLS),
        }
        rounds = [[way() for way in ways.values()] for _ in range(5)]
    print("| | Microseconds |", "|---|---|", sep="\n")
    for name, seconds in zip(ways, np.median(rounds, 0), strict=True):
        print(f"| {name} | {1e6 * seconds / CALLS:.2f} |")


if __name__ == "__main__":
    main()
