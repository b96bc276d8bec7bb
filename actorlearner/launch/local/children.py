"""Starts an actor or an evaluation as a child process that closes its envs on SIGTERM."""

import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

from actorlearner import processes
from actorlearner.actor import Actor
from actorlearner.envs.stalls import CLOSING_THREAD
from actorlearner.launch.local import PRELOAD
from actorlearner.runs.console import print_messages


def start_child(work: Callable[[Connection], None], name: str) -> processes.Process:
    return processes.Process(_main, work, name=name, module=PRELOAD)


def start_actor(actor: Actor) -> processes.Process:
    return start_child(lambda connection: actor.run(), f"actor-{actor.id}")


def _main(connection: Connection, work: Callable[[Connection], None]) -> None:
    signal.signal(signal.SIGTERM, _exit)
    print_messages(quiet=True)
    work(connection)


def _exit(number: int, frame: object) -> None:
    signal.signal(number, lambda *_: None)
    # Envs that are closing already are not interrupted.
    if not any(thread.name == CLOSING_THREAD for thread in threading.enumerate()):
        sys.exit(128 + number)
