"""One real learner and 256 simulated actors over TCP, at rising rates. Exits 1 if a target is missed.

A simulated actor speaks the real protocol, sleeps for as long as its envs would take, and sends a recorded rollout.
The last line replaces the update with nothing and the sleep too, to find the rate at which the queuer itself saturates.
"""

import argparse
import itertools
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from measure import ACTORLEARNER, HERE, megabytes, rate, reports

from actorlearner.actor.inference.local import collector_for
from actorlearner.algorithms import IMPALA
from actorlearner.config import loading
from actorlearner.data.spaces import describe_all
from actorlearner.envs.identity import ActorIdentity
from actorlearner.launch.resolve import resolve
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from actorlearner.policy.weights import synced_weights
from actorlearner.transport import sockets, wire
from actorlearner.transport.link import Finished, Link
from actorlearner.transport.rollouts import to_message

OPTIONS = {"env": f"{HERE / 'sleepy.py'}:Sleepy", "envs_per_actor": 16, "rollout_length": 16}
OPTIONS |= {"algo": "impala", "steps": "1G"}  # the default network depends on both
STEPS, WARM_UP = 16 * 16, 6
TARGET = 8000  # rollouts a second


class Idle(IMPALA):
    def update(self, batch: Any, progress: float) -> dict:
        return {}


def recorded() -> tuple[dict[str, Any], tuple[Any, str]]:
    config, spaces = resolve(loading.gather(None, OPTIONS), "learner")
    policy = Policy(Blueprint(config.policy, spaces["main"]))
    with closing(collector_for(policy, config, ActorIdentity())) as collector:
        message = to_message(collector.collect(0), collector.spec)
    return message, (describe_all(spaces), synced_weights(policy).fingerprint)


def simulate(address: str, seconds: float, message: dict[str, Any], credentials: tuple[Any, str]) -> None:
    with closing(Link(address, None)) as link, suppress(Finished):
        link.join(60)
        link.ready(*credentials)
        version = 0
        time.sleep(random.random() * seconds)
        while True:
            if grant := link.wait_for_credit(in_order=False):
                version = grant["version"]
            time.sleep(seconds)
            link.send([message | {"version": version}], False)


def flood(address: str, actors: int, message: dict[str, Any], credentials: tuple[Any, str]) -> None:
    """Plays all actors in turn. It encodes each rollout once for all, to leave the learner most of the machine."""
    with ExitStack() as stack:
        dealers = [stack.enter_context(sockets.connect(address, None)) for _ in range(actors)]
        for dealer in dealers:
            dealer.rcvtimeo = 30_000
            sockets.send(dealer, wire.encode({"kind": "hello", "protocol": wire.PROTOCOL}))
            header = {"run": wire.decode(dealer.recv_multipart())["run"]}
            ready = {"kind": "ready", "spaces": credentials[0], "fingerprint": credentials[1]}
            sockets.send(dealer, wire.encode(header | ready))

        @lru_cache(maxsize=64)
        def encoded(sequence: int, version: int) -> list[wire.Frame]:
            rollouts = [message | {"version": version}]
            return wire.encode(header | {"kind": "rollout", "sequence": sequence, "has": version, "rollouts": rollouts})

        versions, credits = [0] * actors, [0] * actors
        for sequence in itertools.count(1):
            for number, dealer in enumerate(dealers):
                while not credits[number]:
                    told = wire.decode([dealer.recv()])  # weights of this size need no frame of their own
                    if told["kind"] in ("stop", "rejoin"):
                        return
                    credits[number] += told.get("credits", 0)
                    versions[number] = told.get("version", versions[number])
                credits[number] -= 1
                sockets.send(dealer, encoded(sequence, versions[number]))


def trial(actors: int, offered: float | None, batch: int, seconds: float) -> bool:
    """`offered` is rollouts a second, from all actors. None floods a learner that does not update."""
    with tempfile.TemporaryDirectory() as run, ThreadPoolExecutor(actors) as threads:
        words = [f"--{name}={value}" for name, value in (OPTIONS | {"batch_rollouts": batch}).items()]
        words += [] if offered else ["--algo", f"{__file__}:Idle"]
        words += f"--bind tcp://127.0.0.1:* --max-seconds {WARM_UP + seconds} --report-seconds 1".split()
        with subprocess.Popen(
            [*ACTORLEARNER, "learner", *words, "--run-dir", run], stdout=subprocess.PIPE, text=True
        ) as learner:
            assert learner.stdout
            address, sample = next(line for line in learner.stdout if "--connect" in line).split()[-1], recorded()
            if offered:
                simulated = [threads.submit(simulate, address, actors / offered, *sample) for _ in range(actors)]
            else:
                simulated = [threads.submit(flood, address, actors, *sample)]
            memory = [megabytes(learner.pid) for line in learner.stdout if " ETA " in line][WARM_UP:-1]
        for each in simulated:
            each.result()
        rows = reports(Path(run))
    taken, shares = rate(rows, WARM_UP) / STEPS, Counter[str]()
    for row in rows[WARM_UP:-1]:
        shares.update({name: value for name, value in row.items() if name.startswith("actor_steps_per_second/")})
    least = min(shares.values()) / (shares.total() / actors) if len(shares) == actors else 0
    cells = f"{offered:,.0f}" if offered else "All, with no update", batch, f"{taken:,.0f}", f"{least:.0%}"
    print(
        "",
        *cells,
        f"{rows[-2]['policy_lag/mean']:.0f}",
        f"{memory[0]:.0f} to {memory[-1]:.0f}",
        "",
        sep=" | ",
        flush=True,
    )
    return taken >= (0.9 * offered if offered else TARGET) and least >= 0.8 and memory[-1] < 1.05 * memory[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rates", type=float, nargs="*", default=[256, 1024, 2048], help="Rollouts a second.")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Rollouts/s offered | In a batch | Taken in | Least served actor, of the mean | Lag | Learner MB |")
    print("|---" * 6 + "|")
    cases = [*((offered, 16) for offered in (*arguments.rates, None)), (None, 64)]
    met = [trial(arguments.actors, offered, batch, arguments.seconds) for offered, batch in cases]
    return int(not (met[0] and met[-1]))


if __name__ == "__main__":
    sys.exit(main())
