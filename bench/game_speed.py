"""Measures moves a second on PettingZoo's games: the bare envs on all cores, our training, and RLlib's.

Both trainers run IMPALA with one 64-64 tanh network for all agents, two actors and 32 envs in each. The systems take
turns, and the ratios are medians over the rounds.
"""

import argparse
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import peers
import trials
from measure import ACTORLEARNER, HERE, spread

from actorlearner.config import imports

GAMES = {
    "connect-four": "pettingzoo.classic.connect_four.connect_four:raw_env",
    "spread": "mpe2.simple_spread.simple_spread:parallel_env",
}
ENVS = 32
OURS = f"--algo impala --actors 2 --envs-per-actor {ENVS} --rollout-length 32 --encoder mlp"
RLLIB = replace(peers.RLLIB, script="with_rllib_games.py")
SYSTEMS = ("bare", "ours", "preset", "rllib")


def bare(game: str, seconds: float) -> float:
    """Plays legal moves at random on one env, with the least that its API asks for."""
    env, luck = imports.load(GAMES[game], "env")(), np.random.default_rng(0).integers(840, size=4096).tolist()
    env.reset(seed=0)
    moves, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        if not env.agents:
            env.reset()
        elif game == "spread":
            actions = {agent: luck[(moves + number) % 4096] % 5 for number, agent in enumerate(env.agents)}
            env.step(actions)
            moves += len(actions)
        elif any(env.last(False)[2:4]):
            env.step(None)
        else:
            legal = env.observe(env.agent_selection)["action_mask"].nonzero()[0]
            env.step(legal[luck[moves % 4096] % len(legal)])
            moves += 1
    return moves / seconds


def measure(game: str, system: str, seed: int, arguments: argparse.Namespace) -> float:
    if system == "bare":
        with ProcessPoolExecutor(cores := len(os.sched_getaffinity(0))) as pool:
            return sum(pool.map(bare, [game] * cores, [arguments.seconds] * cores))
    if system == "rllib":
        command = RLLIB.command(arguments.venvs.resolve())
        environment = peers.environment(WORKLOAD=game, GAME=GAMES[game], ENVS=ENVS, DEVICE="cpu", SEED=seed)
    else:
        setting = game if system == "preset" else f"--env {GAMES[game]} {OURS}"
        words = f"train {setting} --steps 1G --report-seconds 0.5 --device cpu --seed {seed} --quiet --run-dir run"
        command, environment = [*ACTORLEARNER, *words.split()], trials.importing(HERE.parent)
    with trials.launch(command, environment) as process:
        return trials.speed(process, 2, arguments.seconds, weigh=False)["speed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="Of each measurement.")
    parser.add_argument("--venvs", type=Path, default=Path("runs/peers"), help="Where RLlib is installed.")
    arguments = parser.parse_args()
    if "rllib" in arguments.systems:
        RLLIB.install(arguments.venvs.resolve())
    for game in arguments.games:
        speeds: dict[str, list[float]] = {system: [] for system in arguments.systems}
        for seed in range(arguments.rounds):
            for system, found in speeds.items():
                found.append(measure(game, system, seed, arguments))
                print(f"{game}, {system}: {found[-1]:,.0f}", file=sys.stderr, flush=True)
        for system, found in speeds.items():
            ratios = [
                f"{statistics.median(a / b for a, b in zip(found, speeds[other], strict=True)):.2f}x {other}"
                for other in ("bare", "rllib")
                if other in speeds and other != system
            ]
            print(f"| {game} | {system} | {spread(found)} | {', '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
