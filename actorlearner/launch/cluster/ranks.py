"""Starts a job's ranks on this machine, or joins those that torchrun or srun has started."""

import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.console import Console
from torch import distributed as dist

from actorlearner import processes
from actorlearner.algorithms.group import Group, RankLost
from actorlearner.config import imports, loading, secrets
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import ClusterConfig, Config
from actorlearner.data.spaces import Spaces, describe_all
from actorlearner.envs.make import Registration
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.cluster import slurm
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.plan import Plan, make_plan
from actorlearner.launch.rank import run_rank
from actorlearner.launch.request import Request, Result, complete
from actorlearner.learner.ranks import Ranks
from actorlearner.runs import checkpoints, files, folder
from actorlearner.runs.console import print_messages
from actorlearner.runs.folder import Folder
from actorlearner.transport import routes

log = logging.getLogger(__name__)
_SUSPECT_SECONDS = 5.0  # that a silent rank 0 is waited for, when it may be the rank that was lost


class RankInfo(NamedTuple):
    """Says which of the ranks that torchrun, srun or Ray has started this process is."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def launch(request: Request, signals: Signals | None = None) -> Result:
    """Runs this process's rank of a job. A caller that passes `signals` stops the run by them, and is not requeued."""
    print_messages(request.options.get("quiet", False))
    requeues = not signals and (request.resume or request.options.get("run_dir"))  # or else it would start anew
    with ExitStack() as stack:
        if info := _rank_info(request.options.get("learners")):
            signals = signals or stack.enter_context(Signals(second_exits=False))
            plan, held, group = _join(request, info, stack)
        else:
            plan, held = make_plan(request, stack)
            print_messages(plan.config.run.quiet)
            # Exiting at once would cost a notebook its kernel, and every variable in it.
            second_exits = "SLURM_STEP_ID" not in os.environ and not Console().is_jupyter
            signals = signals or stack.enter_context(Signals(second_exits))
            group = stack.enter_context(_local_ranks(plan)) if plan.config.cluster.learners > 1 else Group()
        path, summary = run_rank(plan, group, held, signals, info.local_rank if info else 0, request.callbacks)
        if requeues and group.rank == 0:  # before the ranks part
            slurm.requeue_if_due(summary.get("signal"))
        return Result(path, summary)


def _rank_info(wanted: int | None) -> RankInfo | None:
    variables = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= variables.keys() and int(variables["WORLD_SIZE"]) > 1:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    elif (wanted or 1) > 1 and "SLURM_PROCID" in variables and int(variables.get("SLURM_NTASKS", 1)) > 1:
        names = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""  # srun gives each task CPUs of its own
    else:
        return None
    info = RankInfo(*(int(variables.get(name, default)) for name, default in zip(names, (0, 1, 0, 1), strict=True)))
    if wanted not in (None, info.size):
        raise UsageError(
            f"--learners is {wanted}, but {info.size} ranks were started ({names[1]}): a rank is missing or spare."
        )
    return info


def _join(request: Request, info: RankInfo, stack: ExitStack) -> tuple[Plan, Folder | None, Group]:
    """Meets the other ranks. Rank 0 makes the plan, and tells them."""
    options = {**request.options, "learners": info.size}
    timeout = options.get("rank_timeout", ClusterConfig.rank_timeout)
    home = folder.home_of(Path(options.get("run_dir") or request.resume or "runs").expanduser(), checked=False)
    step = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID")]
    note = home / "-".join([".ranks", *step])
    store, host = _open_store(info.rank, note, timeout)
    group = stack.enter_context(_joined_group(store, host, info.rank, info.size, timeout))
    with suppress(OSError):
        note.unlink()
    print_messages(options.get("quiet", False), info.rank)
    if info.rank == 0:
        with group.without_timeout():
            plan, held = make_plan(replace(request, options=options), stack, info.local_size)
        group.broadcast(
            [plain(plan.config.options()), describe_all(plan.policy_spaces), plan.mode, plain(plan.checkpoint_path)]
        )
        return plan, held, group
    told, described, mode, file = group.broadcast(None)
    path = Path(file) if file else None
    with group.without_timeout():
        saved = checkpoints.read(path) if path else None
    # Each rank has itself been given what is not sent: secrets, and objects that have no import path.
    agreed = loading.restore(told)
    for name in options.keys() & agreed.keys():
        if imports.UNIMPORTABLE in str(told[name]):
            agreed[name] = options[name]
        elif secrets.is_lacking(told[name]):
            agreed[name] = agreed[name] | options[name] if isinstance(agreed[name], dict) else options[name]
    spaces = {name: Spaces.rebuild(each) for name, each in described.items()}
    return Plan(Config.of(complete(agreed)), spaces, mode, path, saved), None, group


@contextmanager
def _joined_group(store: dist.Store, host: str, rank: int, size: int, timeout: float) -> Iterator[Group]:
    """Tells the other ranks of a failure. Rank 0 leaves first, since a launcher may kill all ranks when one exits."""
    patience = timeout
    with closing(Ranks(store, host, rank, size, timeout)) as group, closing(group.watchdog()):
        try:
            yield group
        except RankLost as error:
            group.fail(str(error))
            patience = _SUSPECT_SECONDS
            raise
        except BaseException as error:
            text = str(error) if isinstance(error, RunFailed | UsageError) else traceback.format_exc()
            group.fail(f"rank {rank} failed: {text}")
            raise
        finally:
            if rank:
                group.await_rank_0(patience)


@contextmanager
def _local_ranks(plan: Plan) -> Iterator[Group]:
    """Starts the other ranks as children of this process, which is rank 0. They talk over loopback."""
    cluster = plan.config.cluster
    store = serve_store("127.0.0.1", cluster.rank_timeout)
    env = Registration(plan.config.env.env)  # which a child registers by unpickling it
    start = partial(processes.Process, _local_rank, env, replace(plan, checkpoint=None), store.port, module=PRELOAD)
    children = [start(rank, name=f"rank-{rank}", foreground=True) for rank in range(1, cluster.learners)]
    try:
        with _joined_group(store, "127.0.0.1", 0, cluster.learners, cluster.rank_timeout) as group:
            yield group
    finally:
        for child in children:
            with suppress(psutil.Error):
                if psutil.Process(child.pid).status() == psutil.STATUS_STOPPED:
                    child.kill()
        processes.end(children, 10)


def _local_rank(connection: Connection, env: Registration, plan: Plan, port: int, rank: int) -> None:
    """Runs a rank other than 0. Its errors reach the user through rank 0, unless that is what has died."""
    print_messages(plan.config.run.quiet or plan.mode == "train", rank)
    cluster = plan.config.cluster
    with Signals(second_exits=False) as signals:
        plan = replace(plan, checkpoint=checkpoints.read(plan.checkpoint_path) if plan.checkpoint_path else None)
        store = _reach_store("127.0.0.1", port, cluster.rank_timeout)
        try:
            with _joined_group(store, "127.0.0.1", rank, cluster.learners, cluster.rank_timeout) as group:
                run_rank(plan, group, None, signals, rank)
        except RankLost as error:
            if rank == 1 and connection.poll():  # rank 0 sends nothing, so its end has closed
                print(f"error: {error}", file=sys.stderr)
            raise


def serve_store(interface: str, timeout: float) -> dist.TCPStore:
    """Serves the store in which ranks meet. The socket is ours, since torch's own would listen on every interface."""
    if sys.platform == "win32":  # a socket there is no file descriptor, which is what torch takes
        raise UsageError("several learners need Linux or macOS. Use --learners 1.")
    listener = socket.create_server((interface, 0))
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(
        interface or "127.0.0.1", port, None, True, limit, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _reach_store(host: str, port: int, timeout: float, serves: bool = False) -> dist.TCPStore:
    try:
        return dist.TCPStore(host, port, None, serves, timedelta(seconds=timeout), wait_for_workers=False)
    except RuntimeError as error:
        cause = f"cannot listen on port {port}" if serves else f"rank 0 is missing: nothing answers at {host}:{port}"
        raise RankLost(f"{cause} ({str(error).splitlines()[0][:200]})") from None


def _open_store(rank: int, note: Path, timeout: float) -> tuple[dist.Store, str]:
    """Returns the store and its host, which is MASTER_ADDR. Under a bare srun, rank 0 leaves its address in `note`."""
    variables = os.environ
    if "MASTER_ADDR" in variables and "MASTER_PORT" in variables:
        host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        if rank:
            log.info(f"rank {rank} is looking for rank 0 at {host}:{port}")
        store = _reach_store(host, port, timeout, rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True")
        return dist.PrefixStore(f"actorlearner/{variables.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), host
    home = note.parent
    if rank == 0:
        address = _own_address()
        store = serve_store(address if address == "127.0.0.1" else "", timeout)
        home.mkdir(parents=True, exist_ok=True)
        files.write_text(note, f"{address} {store.port}")
        return store, "127.0.0.1"
    log.info(f"rank {rank} is looking for rank 0's address in {note}")
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if note.name in os.listdir(home):  # listing it refreshes what NFS has cached
                host, number = note.read_text().split()
                return _reach_store(host, int(number), timeout), host
        time.sleep(0.2)
    raise RankLost(f"rank 0 is missing after {timeout:g} s, or {home} is not on a file system that all nodes share.")


def _own_address() -> str:
    """Returns this node's address on the way to the node where srun runs."""
    if os.environ.get("SLURM_NNODES", "1") == "1":
        return "127.0.0.1"
    with suppress(KeyError, OSError):
        if not routes.is_loopback(address := routes.address_towards(os.environ["SLURM_LAUNCH_NODE_IPADDR"])):
            return address
    return socket.gethostname()
