"""Speed, memory and time to solve beside other trainers, with equal layers and equal passes over the data.

Each peer is installed into its own venv. The systems take turns, so that a busy spell of the machine falls on all.
Exits 1 if a target is missed.
"""

import argparse
import json
import math
import os
import platform
import signal
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peers
import trials
from measure import ACTORLEARNER, HERE
from standings import BASELINE, STAGES, TORCH, TORCH_PEERS, US, Standings

_IMPALA = "--algo impala --rollout-length 16 --batch-rollouts 1"
_CARTPOLE = f"--env CartPole-v1 {_IMPALA} --envs-per-actor 256 --precision fp32"
_PPO = "--env Pendulum-v1 --algo ppo --rollout-length 64 --epochs 10 --minibatch-size 64 --precision fp32"
_PPO += " --novelty 0 --held-noise-steps 0"  # they would have ended long before a long run does
_ON_PYTHON_ENVS = "--actors 2 --envs-per-actor 32 --env-backend sync"
OUR_FLAGS = {
    ("cartpole", "vector"): f"{_CARTPOLE} --actors 1",
    ("cartpole", "python"): f"{_CARTPOLE} --actors 2 --env-backend sync",
    ("pendulum", "envpool"): f"{_PPO} --activation relu --actors 2 --envs-per-actor 32 --env-backend envpool",
    ("pendulum", "python"): f"{_PPO} --activation relu {_ON_PYTHON_ENVS}",
    ("encoder", "python"): f"{_PPO} --encoder encoder:encoder --no-separate-critic {_ON_PYTHON_ENVS}",
    ("hopper", "python"): "hopper",
    ("dqn", "vector"): "--env CartPole-v1 --algo dqn",
    ("pong", "vector"): f"--env ALE/Pong-v5 {_IMPALA} --actors 2 --envs-per-actor 16",
    ("solve", "vector"): "cartpole --stop-at-return 475",
}
# The seconds of warm-up and of measuring.
WINDOW = 1, 4
PONG_WINDOW = 3, 10
PEERS = {
    peer.name: peer
    for peer in (peers.SB3, peers.SAMPLE_FACTORY, peers.RLLIB, peers.PUFFERLIB, peers.REJAX, peers.RLTOOLS)
}


def _on(envs: str, *systems: str) -> list[tuple[str, str]]:
    return [(system, envs) for system in systems]


# Each round's systems, and the envs that they step.
TURNS = {
    "cartpole": [
        *_on("vector", US, BASELINE, STAGES),
        ("rejax", "jax"),
        ("sb3", "envpool"),
        ("pufferlib", "c"),
        ("sample-factory", "vector"),
        *_on("python", US, STAGES, *TORCH_PEERS),
    ],
    "pendulum": [
        *_on("envpool", US, BASELINE, STAGES),
        ("rejax", "jax"),
        *_on("python", US, STAGES, "rltools", "sb3"),
    ],
    "encoder": _on("python", US, BASELINE, STAGES, "sb3"),
    "hopper": _on("python", US, BASELINE, STAGES),
    "dqn": _on("vector", US, BASELINE, STAGES),
    "pong": [
        *_on("vector", US, BASELINE, STAGES),
        ("sb3", "envpool"),
        *_on("python", "pufferlib", "sample-factory", "rllib"),
    ],
    "solve": [*_on("vector", US, BASELINE), (TORCH, ""), *_on("python", *TORCH_PEERS)],
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, systems = parser.add_argument, [US, STAGES, BASELINE, *PEERS]
    add("--workloads", nargs="+", choices=TURNS, default=list(TURNS))
    add("--systems", nargs="+", choices=systems, default=systems)
    add("--baseline", type=Path, help="A checkout of an earlier version, which takes its turns too.")
    add("--rounds", type=int, default=3, help="Of each speed measurement.")
    add("--seeds", type=int, default=5, help="Of the time to solve.")
    add("--solve-cap", type=float, default=60, help="Seconds after which a run counts as not solved.")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--venvs", type=Path, default=Path("runs/peers"), help="Where the peers are installed.")
    add("--out", type=Path, help="The raw results, as JSON. If the file exists, only what it lacks is run.")
    add("--chart", type=Path, help="The PNG to draw. By default, beside --out.")
    add("--redraw", action="store_true", help="Run nothing: print and draw what --out holds.")
    arguments = parser.parse_args()
    if arguments.redraw and not (arguments.out and arguments.out.exists()):
        parser.error("--redraw needs --out to name saved results")
    arguments.systems = [name for name in arguments.systems if name != BASELINE or arguments.baseline]
    arguments.out = arguments.out or Path(time.strftime("runs/throughput-%Y%m%d-%H%M%S.json"))
    return arguments


def turns(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in range(max(arguments.rounds, arguments.seeds)):
        for workload in arguments.workloads:
            if seed < (arguments.seeds if workload == "solve" else arguments.rounds):
                for system, envs in TURNS[workload]:
                    if (US if system == TORCH else system) in arguments.systems:
                        yield {"workload": workload, "system": system, "envs": envs, "seed": seed}


def measure(arguments: argparse.Namespace, workload: str, system: str, envs: str, seed: int) -> dict[str, float]:
    device, venvs = arguments.device, arguments.venvs.resolve()
    if system == TORCH:
        return trials.import_torch()
    if system == STAGES:
        return trials.stages(OUR_FLAGS[workload, envs], device)
    if system in (US, BASELINE):
        endless = "" if workload == "solve" else "--steps 1G --report-seconds 0.5"
        words = f"train {OUR_FLAGS[workload, envs]} {endless} --device {device} --seed {seed} --quiet --run-dir run"
        command = [*ACTORLEARNER, *words.split()]
        environment = trials.importing(HERE.parent if system == US else arguments.baseline.resolve())
    else:
        command = PEERS[system].command(venvs)
        environment = peers.environment(WORKLOAD=workload, ENVS=envs, DEVICE=device, SEED=seed)
    with trials.launch(command, environment) as process:
        if workload == "solve":
            return trials.time_to_solve(process, arguments.solve_cap)
        return trials.speed(process, *(PONG_WINDOW if workload == "pong" else WINDOW), weigh=workload == "pong")


def run(arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    """Adds to `results`, and saves them after each trial. Trials that failed before are tried again."""
    done, unusable = results["trials"], {}
    for name in arguments.systems:
        try:
            if name in PEERS:
                PEERS[name].install(arguments.venvs.resolve())
        except peers.Failed as error:
            unusable[name] = {"error": str(error)}
    for turn in turns(arguments):
        done[:] = [trial for trial in done if not ("error" in trial and turn.items() <= trial.items())]
        same = [trial for trial in done if (turn | {"seed": trial["seed"]}).items() <= trial.items()]
        hopeless = sum(trial.get("seconds") == math.inf for trial in same) > arguments.seeds / 2  # the median is known
        if hopeless or any(trial["seed"] == turn["seed"] for trial in same):
            continue
        began = time.monotonic()
        try:
            figures = unusable.get(turn["system"]) or measure(arguments, **turn)
        except peers.Failed as error:
            figures = {"error": str(error)}
        done.append(turn | figures | {"took": round(time.monotonic() - began, 1)})
        print(json.dumps(done[-1]), file=sys.stderr)
        (draft := arguments.out.with_suffix(".tmp")).write_text(json.dumps(results, indent=1))
        draft.replace(arguments.out)


def main() -> int:
    arguments = parse()
    machine = f"{os.cpu_count()} {platform.machine()} cores, torch {version('torch')} on {arguments.device}"
    fresh = {"machine": machine, "solve_cap": arguments.solve_cap, "our_flags": list(OUR_FLAGS.values())}
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else fresh | {"trials": []}
    stopped = False
    if not arguments.redraw:
        if changed := [f"{name} {results[name]}" for name in fresh if results[name] != fresh[name]]:
            sys.exit(f"{arguments.out} was measured with {'; '.join(changed)}. Give another --out.")
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        for number in (signal.SIGTERM, signal.SIGHUP):  # or the running system would be left behind
            signal.signal(number, signal.default_int_handler)
        try:
            run(arguments, results)
        except KeyboardInterrupt:
            stopped = True
        print(f"{'stopped, resume with' if stopped else 'saved in'} --out {arguments.out}", file=sys.stderr)
    standings = Standings(results)
    print(standings.markdown())
    standings.draw(arguments.chart or arguments.out.with_suffix(".png"))
    return 130 if stopped else int(standings.failed())


if __name__ == "__main__":
    sys.exit(main())
