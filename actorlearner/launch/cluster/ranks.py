"""Starts a job's ranks on this machine, or joins those that torchrun or srun has started."""

import logging
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from rich.console import Console
from torch import distributed as dist

from actorlearner import hardware, imports, processes
from actorlearner.config import loading
from actorlearner.config.schema import ClusterConfig, Config, plain
from actorlearner.errors import RunFailed, UsageError
from actorlearner.group import Group, RankLost, Ranks
from actorlearner.launch.cluster import stores
from actorlearner.launch.cluster.watchdog import watched
from actorlearner.launch.local.janitor import Janitor
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.plan import Plan, make_plan
from actorlearner.launch.rank import run_rank
from actorlearner.launch.request import Outcome, Request
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.console import print_messages
from actorlearner.spaces import Spaces

log = logging.getLogger(__name__)


class Seat(NamedTuple):
    """This process's place among ranks that something else has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def launch(request: Request, signals: Signals | None = None) -> Outcome:
    """`signals` is for a caller that stops the run by other means than this process's signals."""
    print_messages(request.options.get("quiet", False))
    with ExitStack() as stack:
        if seat := _seat(request):
            return _join(request, seat, stack, signals)
        plan, held = make_plan(request, stack)
        print_messages(plan.config.run.quiet)
        # Exiting at once would cost a notebook its kernel, and every variable in it.
        second_exits = "SLURM_STEP_ID" not in os.environ and not Console().is_jupyter
        signals = signals or stack.enter_context(Signals(second_exits))
        group = stack.enter_context(_local_ranks(plan)) if plan.config.cluster.learners > 1 else Group()
        return Outcome(*run_rank(plan, group, held, signals, 0, request.callbacks))


def _seat(request: Request) -> Seat | None:
    variables, wanted = os.environ, request.options.get("learners")
    if wanted is None and "SLURM_STEP_ID" in variables:
        wanted = request.saved_learners
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= variables.keys() and int(variables["WORLD_SIZE"]) > 1:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    elif (wanted or 1) > 1 and "SLURM_PROCID" in variables and int(variables.get("SLURM_NTASKS", 1)) > 1:
        names = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""  # srun gives each task CPUs of its own
    else:
        return None
    seat = Seat(*(int(variables.get(name, default)) for name, default in zip(names, (0, 1, 0, 1), strict=True)))
    if wanted not in (None, seat.size):
        raise UsageError(
            f"--learners is {wanted}, but {seat.size} ranks were started ({names[1]}): a rank is missing or spare."
        )
    return seat


def _join(request: Request, seat: Seat, stack: ExitStack, signals: Signals | None) -> Outcome:
    signals = signals or stack.enter_context(Signals(second_exits=False))
    options = {**request.options, "learners": seat.size}
    timeout = options.get("rank_timeout", ClusterConfig.rank_timeout)
    home = folder.home_of(Path(options.get("run_dir") or request.resume or "runs").expanduser(), checked=False)
    store = stores.from_environment(seat.rank, home, timeout)
    group = stack.enter_context(_member(store, seat.rank, seat.size, timeout))
    stores.forget_address(home)
    print_messages(options.get("quiet", False), seat.rank)
    with group.without_timeout():
        plan, held = (
            make_plan(replace(request, options=options), stack, seat.local_size) if seat.rank == 0 else (None, None)
        )
    told = group.broadcast(
        plan and [plain(plan.config.options()), plan.spaces.describe(), plan.mode, plain(plan.checkpoint_path)]
    )
    if plan is None:
        objects = {name: value for name, value in options.items() if imports.UNIMPORTABLE in str(told[0][name])}
        path = told[3] and Path(told[3])
        with group.without_timeout():
            saved = checkpoints.read(path) if path else None
        plan = Plan(Config.of(loading.restore(told[0]) | objects), Spaces.rebuild(told[1]), told[2], path, saved)
    card = seat.local_rank if torch.cuda.device_count() > 1 else 0  # a scheduler may show each task only its own
    return Outcome(*run_rank(plan, group, held, signals, card, request.callbacks), seat.rank)


@contextmanager
def _member(store: dist.Store, rank: int, size: int, timeout: float) -> Iterator[Group]:
    with closing(Ranks(store, rank, size, timeout, log.info)) as group, watched(group):
        try:
            yield group
        except BaseException as error:
            text = str(error) if isinstance(error, RunFailed | UsageError) else traceback.format_exc()
            group.fail(text if isinstance(error, RankLost) else f"rank {rank} failed: {text}")
            raise


@contextmanager
def _local_ranks(plan: Plan) -> Iterator[Group]:
    """This process is rank 0. The ranks talk over loopback."""
    cluster = plan.config.cluster
    hardware.device(plan.config.compute.device, f"rank {cluster.learners - 1}'s --device", cluster.learners - 1)
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    with ExitStack() as stack:
        janitor = stack.enter_context(closing(Janitor([multiprocessing.util.get_temp_dir()])))
        store = stores.serve("127.0.0.1", cluster.rank_timeout)
        children: list[Any] = []
        stack.callback(_end, children)
        for rank in range(1, cluster.learners):
            children.append(
                processes.start(_local_rank, replace(plan, checkpoint=None), store.port, rank, name=f"rank-{rank}")
            )
            janitor.tell(f"+{children[-1].pid}")
        yield stack.enter_context(_member(store, 0, cluster.learners, cluster.rank_timeout))


def _end(children: list[Any]) -> None:
    deadline = time.monotonic() + 10
    for child in children:
        child.join(0 if _is_stopped(child.pid) else max(0, deadline - time.monotonic()))
        child.kill()
        child.join()


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _local_rank(plan: Plan, port: int, rank: int) -> None:
    print_messages(plan.config.run.quiet or plan.mode == "train", rank)
    size, timeout, path = plan.config.cluster.learners, plan.config.cluster.rank_timeout, plan.checkpoint_path
    try:
        with Signals(second_exits=False) as signals:
            plan = replace(plan, checkpoint=checkpoints.read(path) if path else None)
            with _member(stores.reach("127.0.0.1", port, timeout), rank, size, timeout) as group:
                run_rank(plan, group, None, signals, rank)
    except Exception:  # rank 0 has been told, and tells the user
        sys.exit(1)
