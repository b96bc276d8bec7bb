"""Feeds damaged rollout messages and checkpoints to our own readers, under a memory cap.

Anything but a clean refusal or a clean result ends it with a traceback.
"""

import argparse
import io
import random
import resource
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import psutil

import actorlearner
from actorlearner.actor.inference.local import collector_for
from actorlearner.config import loading
from actorlearner.config.schema import Config
from actorlearner.envs.identity import ActorIdentity
from actorlearner.runs import checkpoints
from actorlearner.transport import rollouts, wire

OPTIONS = {
    "env": "CartPole-v1",
    "envs_per_actor": 2,
    "rollout_length": 24,
    "hidden": [2],
    "core": "gru",
    "core_size": 2,
}


def damaged(data: bytes, rng: random.Random) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.randrange(len(changed) + 1), rng.choice([1, 1, 1, 2, 4, 32])
        other = rng.randrange(len(data))
        new = rng.choice(
            [rng.randbytes(size), rng.randbytes(size), b"\xff" * size, b"", data[other : other + 2 * size]]
        )
        changed[at : at + size] = new
    return bytes(changed[: rng.randrange(len(changed) + 1)] if rng.random() < 0.05 else changed)


def repacked(data: bytes, rng: random.Random) -> bytes:
    """Damage inside an archive whose checksums are right, so that it reaches the unpickler."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if name.endswith("data.pkl") else old.read(name))
    return result.getvalue()


def fuzz(
    name: str, attempt: Callable[[], object], refusal: type[Exception] | tuple[type[Exception], ...], seconds: float
) -> None:
    outcomes, end = Counter[str](), time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            attempt()
            outcomes["read"] += 1
        except refusal:
            outcomes["refused"] += 1
    print(f"{name}: {outcomes.total():,} cases, {outcomes['refused']:,} refused, no crash")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="For each reader.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # torch remarks on each odd pickle protocol
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as run:
        policy = actorlearner.load_policy(actorlearner.train(**OPTIONS, actors=0, steps=1, run_dir=run, quiet=True))
        path, state = checkpoints.newest(Path(run))
        config, whole = Config.of(loading.restore(state["options"])), path.read_bytes()
        with closing(collector_for(policy, config, ActorIdentity())) as collector:
            layout = collector.spec
            (frame,) = wire.encode(rollouts.to_message(collector.collect(0), layout))
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)

        def read_checkpoint() -> object:
            path.write_bytes(rng.choice([damaged, repacked])(whole, rng))
            return checkpoints.read(path)

        def read_rollout() -> object:
            return rollouts.from_message(wire.decode([damaged(frame, rng)]), layout, 0)

        fuzz("rollouts", read_rollout, wire.BadMessage, arguments.seconds)
        fuzz("checkpoints", read_checkpoint, (actorlearner.UsageError, actorlearner.RunFailed), arguments.seconds)


if __name__ == "__main__":
    main()
