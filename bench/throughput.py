"""Speed, memory and time to solve beside other trainers, with equal layers and equal passes over the data.

Each peer is installed into its own venv. The systems take turns, so that a busy spell of the machine falls on all.
--workloads, --systems and --envs choose a part of the turns. The chart is drawn only once all of its bars are measured.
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
from collections.abc import Collection, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peers
import trials
from measure import ACTORLEARNER, HERE
from standings import BASELINE, CHARTED_WORKLOADS, ENVS, NO_FAST, STAGES, TORCH, TORCH_PEERS, US, Standings

_IMPALA = "--algo impala --rollout-length 16 --batch-rollouts 1"
_CARTPOLE = f"--env CartPole-v1 {_IMPALA} --envs-per-actor 256 --precision fp32"
_PPO = "--env Pendulum-v1 --algo ppo --rollout-length 64 --epochs 10 --minibatch-size 64 --precision fp32"
_PPO += " --novelty 0 --held-noise-steps 0"  # they would have ended long before a long run does
_ON_PYTHON_ENVS = "--actors 2 --envs-per-actor 32 --env-backend sync"
_RECURRENT = (
    "--env CartPole-v1 --algo ppo --hidden 64 64 --activation tanh --core-size 128 --actors 1 --envs-per-actor 16 "
    "--rollout-length 64 --epochs 4 --minibatch-size 256 --precision fp32 --novelty 0"
)
OUR_FLAGS = {
    ("cartpole", "vector"): f"{_CARTPOLE} --actors 1",
    ("cartpole", "python"): f"{_CARTPOLE} --actors 2 --env-backend sync",
    ("pendulum", "envpool"): f"{_PPO} --activation relu --actors 2 --envs-per-actor 32 --env-backend envpool",
    ("pendulum", "python"): f"{_PPO} --activation relu {_ON_PYTHON_ENVS}",
    ("encoder", "python"): f"{_PPO} --encoder encoder:encoder --no-separate-critic {_ON_PYTHON_ENVS}",
    ("gru", "vector"): f"{_RECURRENT} --core gru --no-separate-critic",
    ("lstm", "vector"): f"{_RECURRENT} --core lstm --no-separate-critic",
    ("two-grus", "vector"): f"{_RECURRENT} --core gru --separate-critic",
    ("two-lstms", "vector"): f"{_RECURRENT} --core lstm --separate-critic",
    ("hopper", "python"): "hopper",
    ("dqn", "vector"): "--env CartPole-v1 --algo dqn",
    ("pong", "vector"): f"--env ALE/Pong-v5 {_IMPALA} --actors 2 --envs-per-actor 16",
    ("solve", "vector"): "cartpole --stop-at-return 475",
}
# The seconds of warm-up and of measuring.
WINDOW = 1, 4
LONG_WINDOWS = {"pong": (3, 10), **dict.fromkeys(["gru", "lstm", "two-grus", "two-lstms"], (2, 8))}
PEERS = {
    peer.name: peer
    for peer in (peers.SB3, peers.SAMPLE_FACTORY, peers.RLLIB, peers.PUFFERLIB, peers.REJAX, peers.RLTOOLS)
}
RECURRENT_SB3 = replace(peers.SB3, script="recurrent_with_sb3.py")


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
    "gru": _on("vector", US, NO_FAST, BASELINE, STAGES, "sample-factory"),
    "lstm": [*_on("vector", US, NO_FAST, BASELINE, STAGES, "sample-factory"), ("sb3", "envpool"), ("pufferlib", "c")],
    "two-grus": _on("vector", US, NO_FAST, BASELINE, STAGES),
    "two-lstms": _on("vector", US, NO_FAST, BASELINE, STAGES),
    "hopper": _on("python", US, BASELINE, STAGES),
    "dqn": _on("vector", US, BASELINE, STAGES),
    "pong": [
        *_on("vector", US, BASELINE, STAGES),
        ("sb3", "envpool"),
        *_on("python", "pufferlib", "sample-factory", "rllib"),
    ],
    "solve": [*_on("vector", US, BASELINE), (TORCH, ""), *_on("python", *TORCH_PEERS)],
}
# Where the machine decides which of a peer's settings is best, each takes a turn, and the best one counts.
PEER_SETTINGS = {
    ("gru", "sample-factory"): ("async", "one thread", "all threads"),
    ("lstm", "sample-factory"): ("async", "one thread", "all threads"),
    ("lstm", "sb3"): ("one thread", "all threads"),
    ("lstm", "pufferlib"): ("one thread", "all threads"),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, systems = parser.add_argument, [US, NO_FAST, STAGES, BASELINE, *PEERS]
    add("--workloads", nargs="+", choices=TURNS, default=list(TURNS))
    add("--systems", nargs="+", choices=systems, default=systems)
    add("--envs", nargs="+", choices=ENVS, default=list(ENVS), help="Run only the turns on these kinds of env.")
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
    if not any(turns(arguments)):
        parser.error("none of these --systems takes a turn in these --workloads on these --envs")
    arguments.out = arguments.out or Path(time.strftime("runs/throughput-%Y%m%d-%H%M%S.json"))
    return arguments


def turns(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for seed in range(max(arguments.rounds, arguments.seeds)):
        for workload in arguments.workloads:
            if seed < (arguments.seeds if workload == "solve" else arguments.rounds):
                for system, envs in TURNS[workload]:
                    if is_chosen(arguments, system, envs):
                        turn = {"workload": workload, "system": system, "envs": envs, "seed": seed}
                        for setting in PEER_SETTINGS.get((workload, system), [""]):
                            yield turn | {"setting": setting}


def is_chosen(arguments: argparse.Namespace, system: str, envs: str) -> bool:
    if system == TORCH:
        return US in arguments.systems
    return system in arguments.systems and envs in arguments.envs


def unmeasured(results: dict[str, Any], workloads: Collection[str]) -> list[str]:
    """Names the turns of ours and of the peers in these workloads that have no figure."""
    measured = {(each["workload"], each["system"], each["envs"]) for each in results["trials"] if "error" not in each}
    return [
        f"{system} on {workload} ({ENVS[envs]})"
        for workload in workloads
        for system, envs in TURNS[workload]
        if (system == US or system in PEERS) and (workload, system, envs) not in measured
    ]


def measure(
    arguments: argparse.Namespace, workload: str, system: str, envs: str, seed: int, setting: str
) -> dict[str, float]:
    device, venvs = arguments.device, arguments.venvs.resolve()
    if system == TORCH:
        return trials.import_torch()
    if system == STAGES:
        return trials.stages(f"{OUR_FLAGS[workload, envs]} --steps 1G", device)  # the defaults follow the budget
    if system in (US, NO_FAST, BASELINE):
        endless = "" if workload == "solve" else "--steps 1G --report-seconds 0.5"
        words = f"train {OUR_FLAGS[workload, envs]} {endless} --device {device} --seed {seed} --quiet --run-dir run"
        command = [*ACTORLEARNER, *words.split(), *(["--no-fast"] if system == NO_FAST else [])]
        environment = trials.importing(arguments.baseline.resolve() if system == BASELINE else HERE.parent)
    else:
        command = (RECURRENT_SB3 if (workload, system) == ("lstm", "sb3") else PEERS[system]).command(venvs)
        environment = peers.environment(WORKLOAD=workload, ENVS=envs, DEVICE=device, SEED=seed, SETTING=setting)
    with trials.launch(command, environment) as process:
        if workload == "solve":
            return trials.time_to_solve(process, arguments.solve_cap)
        return trials.speed(process, *LONG_WINDOWS.get(workload, WINDOW), weigh=workload == "pong")


def run(arguments: argparse.Namespace, results: dict[str, Any]) -> None:
    """Adds to `results`, and saves them after each trial. Trials that failed before are tried again."""
    done, unusable = results["trials"], {}
    for name in dict.fromkeys(turn["system"] for turn in turns(arguments)):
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
    if missing := unmeasured(results, standings.workloads):
        print(f"\nNot measured, so left out of the ratios: {', '.join(missing)}.")
    if missing := unmeasured(results, CHARTED_WORKLOADS):
        print(f"no chart is drawn, since {len(missing)} of its bars are not measured", file=sys.stderr)
    else:
        standings.draw(arguments.chart or arguments.out.with_suffix(".png"))
    return 130 if stopped else int(standings.failed())


if __name__ == "__main__":
    sys.exit(main())
