"""Starts a job's ranks on this machine, or joins those that torchrun or srun has started."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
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
from actorlearner.config.schema import ClusterConfig, Config, plain
from actorlearner.data.spaces import Spaces, describe_all
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.cluster import stores
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.options import complete
from actorlearner.launch.plan import Plan, make_plan
from actorlearner.launch.rank import run_rank
from actorlearner.launch.request import Outcome, Request
from actorlearner.learner.ranks import Ranks
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.console import print_messages

_SUSPECT_SECONDS = 5.0  # that a silent rank 0 is waited for, when it may be the rank that was lost


class RankInfo(NamedTuple):
    """Says which of the ranks that torchrun, srun or Ray has started this process is."""

    rank: int
    size: int
    local_rank: int
    local_size: int


def launch(request: Request, signals: Signals | None = None) -> Outcome:
    """Runs this process's rank of a job. A caller may pass `signals` to stop the run by means of its own."""
    with launched(request, signals) as outcome:
        return outcome


@contextmanager
def launched(request: Request, signals: Signals | None = None) -> Iterator[Outcome]:
    """Does what `launch` does, and then runs the block, before the ranks part."""
    print_messages(request.options.get("quiet", False))
    with ExitStack() as stack:
        if info := _rank_info(request):
            yield _join(request, info, stack, signals)
            return
        plan, held = make_plan(request, stack)
        print_messages(plan.config.run.quiet)
        # Exiting at once would cost a notebook its kernel, and every variable in it.
        second_exits = "SLURM_STEP_ID" not in os.environ and not Console().is_jupyter
        signals = signals or stack.enter_context(Signals(second_exits))
        group = stack.enter_context(_local_ranks(plan)) if plan.config.cluster.learners > 1 else Group()
        yield Outcome(*run_rank(plan, group, held, signals, 0, request.callbacks))


def _rank_info(request: Request) -> RankInfo | None:
    variables, wanted = os.environ, request.options.get("learners")
    if wanted is None and "SLURM_STEP_ID" in variables:
        wanted = request.saved_learners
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


def _join(request: Request, info: RankInfo, stack: ExitStack, signals: Signals | None) -> Outcome:
    signals = signals or stack.enter_context(Signals(second_exits=False))
    options = {**request.options, "learners": info.size}
    timeout = options.get("rank_timeout", ClusterConfig.rank_timeout)
    home = folder.home_of(Path(options.get("run_dir") or request.resume or "runs").expanduser(), checked=False)
    store, host = stores.from_environment(info.rank, home, timeout)
    group = stack.enter_context(_joined_group(store, host, info.rank, info.size, timeout))
    stores.forget_address(home)
    print_messages(options.get("quiet", False), info.rank)
    with group.without_timeout():
        plan, held = (
            make_plan(replace(request, options=options), stack, info.local_size) if info.rank == 0 else (None, None)
        )
    told = group.broadcast(
        plan
        and [plain(plan.config.options()), describe_all(plan.policy_spaces), plan.mode, plain(plan.checkpoint_path)]
    )
    if plan is None:
        objects = {name: value for name, value in options.items() if imports.UNIMPORTABLE in str(told[0].get(name))}
        path = told[3] and Path(told[3])
        with group.without_timeout():
            saved = checkpoints.read(path) if path else None
        spaces = {name: Spaces.rebuild(described) for name, described in told[1].items()}
        # Each rank has been given the secrets itself, which are not sent.
        agreed = loading.restore(told[0]) | objects
        for name in options.keys() & agreed.keys():
            if secrets.is_lacking(told[0][name]):
                is_table = isinstance(agreed[name], dict)
                agreed[name] = agreed[name] | options[name] if is_table else options[name]
        plan = Plan(Config.of(complete(agreed)), spaces, told[2], path, saved)
    return Outcome(*run_rank(plan, group, held, signals, info.local_rank, request.callbacks), info.rank)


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
    store = stores.serve("127.0.0.1", cluster.rank_timeout)
    start = partial(processes.Process, _local_rank, replace(plan, checkpoint=None), store.port, module=PRELOAD)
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


def _local_rank(connection: Connection, plan: Plan, port: int, rank: int) -> None:
    """Runs a rank other than 0. Its errors reach the user through rank 0, unless that is what has died."""
    print_messages(plan.config.run.quiet or plan.mode == "train", rank)
    cluster = plan.config.cluster
    with Signals(second_exits=False) as signals:
        plan = replace(plan, checkpoint=checkpoints.read(plan.checkpoint_path) if plan.checkpoint_path else None)
        store = stores.reach("127.0.0.1", port, cluster.rank_timeout)
        try:
            with _joined_group(store, "127.0.0.1", rank, cluster.learners, cluster.rank_timeout) as group:
                run_rank(plan, group, None, signals, rank)
        except RankLost as error:
            if rank == 1 and connection.poll():  # rank 0 sends nothing, so its end has closed
                print(f"error: {error}", file=sys.stderr)
            raise
