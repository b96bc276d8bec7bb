"""Starts worker processes on a Ray cluster, and supervised actors in them."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from actorlearner.actor.loop import Actor
from actorlearner.config.schema import Config
from actorlearner.launch.cluster import gpus
from actorlearner.processes import Child, ExitStatus, error_of
from actorlearner.runs.console import print_messages
from actorlearner.transport import keys, sockets


class Worker:
    """Runs functions as if in the user's folder. Ray ends it when the process that made it ends."""

    def prepare(self, folder: str, paths: list[str]) -> str:
        with suppress(OSError):
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]
        return address()

    def call(self, function: Callable[..., object], *args: object) -> object:
        return function(*args)


def start_worker(**resources: object) -> tuple[ActorHandle, ray.ObjectRef]:
    """Returns a new worker and its future address, which is ready once it has a place."""
    worker: Any = ray.remote(Worker).options(**resources).remote()
    return worker, worker.prepare.remote(os.getcwd(), sys.path)


def address() -> str:
    return ray.util.get_node_ip_address()


def cluster_gpus() -> float:
    return ray.cluster_resources().get("GPU", 0)


def is_ready(future: ray.ObjectRef, seconds: float | None = 0) -> bool:
    return bool(ray.wait([future], timeout=seconds)[0])


def listen(config: Config) -> tuple[sockets.Listener, Callable[[Actor], Child]]:
    """Returns a socket for actors on any node, with keys made for it alone, and the way to start such an actor."""
    made = keys.generate()
    return sockets.Listener(f"tcp://{address()}:*", made["learner"]), partial(RayChild, config, made["actor"])


class RayChild(Child):
    """Runs an actor in a Ray worker of its own."""

    def __init__(self, config: Config, key: keys.Key, actor: Actor) -> None:
        self._worker, self._placed = start_worker(
            num_cpus=config.actor.actor_threads,
            num_gpus=gpus.for_actor(config, cluster_gpus()),
            scheduling_strategy="SPREAD",
        )
        self._error: Any = self._worker.call.remote(error_of, _act, replace(actor, key=key))

    def is_pending(self) -> bool:
        return not is_ready(self._placed)

    def wait(self, seconds: float | None = 0) -> ExitStatus | None:
        if not is_ready(self._error, seconds):
            return None
        try:
            return ExitStatus("lost its learner.", ray.get(self._error))
        except RayError as error:
            return ExitStatus(f"was lost with its Ray worker or node ({type(error).__name__}).")

    def terminate(self) -> None:
        """Does nothing, since the actor ends by itself on hearing that the learner has."""

    def kill(self) -> None:
        ray.kill(self._worker)


def _act(actor: Actor) -> None:
    print_messages(quiet=True)
    actor.run()
