"""Speed, memory and time to solve beside other trainers, with equal layers and one pass over the data.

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
from measure import ACTORLEARNER
from standings import STAGES, TORCH, US, Standings

_CARTPOLE = "--env CartPole-v1 --actors 1 --envs-per-actor 256 --rollout-length 16 --batch-rollouts 1"
OUR_FLAGS = {
    ("cartpole", "vector"): _CARTPOLE,
    ("cartpole", "python"): _CARTPOLE.replace("--actors 1", "--actors 2 --env-backend sync"),
    ("pong", "vector"): "--env ALE/Pong-v5 --actors 2 --envs-per-actor 16 --rollout-length 16 --batch-rollouts 1",
    ("solve", "vector"): "cartpole --stop-at-return 475",
}
# The seconds of warm-up and of measuring.
WINDOWS = {"cartpole": (1.5, 5), "pong": (3, 12)}
PEERS = {peer.name: peer for peer in (peers.SB3, peers.SAMPLE_FACTORY, peers.RLLIB, peers.PUFFERLIB)}
# Each round's systems, and the envs that they step.
TURNS = {
    "cartpole": [
        (US, "vector"),
        (STAGES, ""),
        ("sb3", "envpool"),
        ("pufferlib", "c"),
        ("sample-factory", "vector"),
        *((system, "python") for system in (US, "pufferlib", "sb3", "sample-factory", "rllib")),
    ],
    "pong": [
        (US, "vector"),
        (STAGES, ""),
        ("sb3", "envpool"),
        *((system, "python") for system in ("pufferlib", "sample-factory", "rllib")),
    ],
    "solve": [(US, "vector"), (TORCH, ""), *((system, "python") for system in PEERS)],
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, systems = parser.add_argument, [US, *PEERS]
    add("--workloads", nargs="+", choices=TURNS, default=list(TURNS))
    add("--systems", nargs="+", choices=systems, default=systems)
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
    arguments.out = arguments.out or Path(time.strftime("runs/throughput-%Y%m%d-%H%M%S.json"))
    return arguments


def turns(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in range(max(arguments.rounds, arguments.seeds)):
        for workload in arguments.workloads:
            if seed < (arguments.seeds if workload == "solve" else arguments.rounds):
                for system, envs in TURNS[workload]:
                    if (system if system in PEERS else US) in arguments.systems:
                        yield {"workload": workload, "system": system, "envs": envs, "seed": seed}


def measure(arguments: argparse.Namespace, workload: str, system: str, envs: str, seed: int) -> dict[str, float]:
    device, venvs = arguments.device, arguments.venvs.resolve()
    if system == TORCH:
        return trials.import_torch()
    if system == STAGES:
        return trials.stages(OUR_FLAGS[workload, "vector"], device)
    if system == US:
        endless = "" if workload == "solve" else "--steps 1G --report-seconds 0.5"
        words = f"train {OUR_FLAGS[workload, envs]} {endless} --device {device} --seed {seed} --quiet --run-dir run"
        command, environment = [*ACTORLEARNER, *words.split()], {}
    else:
        command = PEERS[system].command(venvs)
        environment = peers.environment(WORKLOAD=workload, ENVS=envs, DEVICE=device, SEED=seed)
    with trials.launch(command, environment) as process:
        if workload == "solve":
            return trials.time_to_solve(process, arguments.solve_cap)
        return trials.speed(process, *WINDOWS[workload], weigh=workload == "pong")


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
        try:
            figures = unusable.get(turn["system"]) or measure(arguments, **turn)
        except peers.Failed as error:
            figures = {"error": str(error)}
        done.append(turn | figures)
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
