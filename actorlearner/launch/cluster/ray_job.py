"""Runs a job's learner ranks on a Ray cluster, and starts them again if one is lost. Each rank starts its actors."""

import logging
import os
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.cluster import gpus
from actorlearner.launch.cluster.ranks import launch
from actorlearner.launch.cluster.ray_workers import cluster_gpus, is_ready, start_worker
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Request, Result
from actorlearner.runs import checkpoints

log = logging.getLogger(__name__)
_asked_to_stop = Signals()  # of a rank's process, which the driver's signals reach by a call


class _WorkerLost(RunFailed):
    """A rank's worker or node has gone."""


def run_on_ray(request: Request, config: Config, home: Path) -> Result:
    """Runs the job to its end. `config` has the defaults of what the ranks will resolve on their own nodes."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect()
            stack.callback(ray.shutdown)
        signals, failures = stack.enter_context(Signals()), 0
        home.mkdir(parents=True, exist_ok=True)
        while True:
            saved = max(checkpoints.listed(home), default=0)
            try:
                return _attempt(request, config, home, signals)
            except _WorkerLost as lost:
                failures = 1 if max(checkpoints.listed(home), default=0) > saved else failures + 1
                if failures > config.actor.max_restarts or signals.received:
                    raise RunFailed(f"{lost} Go on with `actorlearner resume`.") from None
                log.warning(f"{lost} Starting the ranks again from the last checkpoint.")
            options = {**request.options, "resume_if_exists": True}
            request = replace(request, options=options, resume=request.resume and home)
            time.sleep(1)  # for the old rank 0 to let go of the folder


def _connect() -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
    except ConnectionError:
        raise UsageError("found no Ray cluster. Start one with `ray start --head`, or set RAY_ADDRESS.") from None


def _attempt(request: Request, config: Config, home: Path, signals: Signals) -> Result:
    size = config.cluster.learners
    fraction = gpus.for_rank(config, cluster_gpus())
    # Rank 0 writes the run folder, so it stays on the user's node if that has what it needs.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    places = ["SPREAD" if rank or request.is_one_of_many else here for rank in range(size)]
    with ExitStack() as stack:
        started = [
            start_worker(num_cpus=1, num_gpus=fraction, max_concurrency=2, scheduling_strategy=x) for x in places
        ]
        workers = [worker for worker, _ in started]
        for worker in workers:
            stack.callback(ray.kill, worker)
        try:
            for rank, (_, placed) in enumerate(started):
                needs = "a CPU and a GPU" if fraction else "a CPU"
                _await_place(placed, f"rank {rank} is waiting for {needs} in the cluster", signals)
            host, port = ray.get([started[0][1], workers[0].call.remote(_free_port)])
        except RayActorError:
            raise _WorkerLost("a rank was lost as it started.") from None
        shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(port), "LOCAL_RANK": "0"}
        futures = [
            worker.call.remote(_rank, request, home, shared | {"RANK": str(rank)})
            for rank, worker in enumerate(workers)
        ]
        return _outcome(futures, workers, signals)


def _await_place(placed: ray.ObjectRef, complaint: str, signals: Signals) -> None:
    complain_at = time.monotonic() + 15
    while not is_ready(placed, 0.2):
        if signals.received:
            raise RunFailed(f"stopped while {complaint.replace(' is ', ' was ')}.")
        if time.monotonic() > complain_at:
            complain_at += 300
            log.warning(complaint)


def _outcome(futures: list[ray.ObjectRef], workers: list[ActorHandle], signals: Signals) -> Result:
    told = False
    while not ray.wait(futures[:1], timeout=0.2)[0]:  # rank 0 saves and tests however the others have ended
        if signals.received and not told:
            told = bool([worker.call.remote(_stop, signals.received) for worker in workers])
    ray.wait(futures, num_returns=len(futures), timeout=10)
    results = []
    for rank, future in enumerate(futures):
        try:
            with suppress(TimeoutError):
                results.append(ray.get(future, timeout=0))
        except RayActorError:
            raise _WorkerLost(f"rank {rank} was lost with its Ray worker or node.") from None
        except RayError as error:
            results.append(RunFailed(f"rank {rank} failed: {error}"))
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results[0]


def _rank(request: Request, home: Path, variables: dict[str, str]) -> Result | Exception:
    if variables["RANK"] == "0" and not home.is_dir():
        return UsageError(f"rank 0 is on {socket.gethostname()}, which cannot see {home}. Use a shared --run-dir.")
    os.environ.update(variables)
    try:
        return launch(request, _asked_to_stop)
    except (UsageError, RunFailed) as error:
        return error


def _stop(number: int) -> None:
    _asked_to_stop.received = number


def _free_port() -> int:
    with socket.create_server(("", 0)) as probe:
        return probe.getsockname()[1]
