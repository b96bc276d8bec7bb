"""Starts an actor or an evaluation as a child process that closes its envs on SIGTERM."""

import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from actorlearner import processes
from actorlearner.actor.loop import Actor
from actorlearner.envs.stalls import CLOSING_THREAD
from actorlearner.launch.local import PRELOAD, PRELOAD_WITHOUT_TORCH
from actorlearner.runs.console import print_messages


def start_child(work: Callable[[Connection], None], name: str, module: str = PRELOAD) -> processes.Process:
    return processes.Process(_main, work, name=name, module=module)


def start_actor(actor: Actor) -> processes.Process:
    module = PRELOAD_WITHOUT_TORCH if actor.own.get("inference") == "central" else PRELOAD
    return start_child(lambda connection: actor.run(), f"actor-{actor.id}", module)


def _main(connection: Connection, work: Callable[[Connection], None]) -> None:
    signal.signal(signal.SIGTERM, _exit)
    print_messages(quiet=True)
    work(connection)


def _exit(number: int, frame: object) -> None:
    signal.signal(number, lambda *_: None)
    # Envs that are closing already are not interrupted.
    if not any(thread.name == CLOSING_THREAD for thread in threading.enumerate()):
        sys.exit(128 + number)
