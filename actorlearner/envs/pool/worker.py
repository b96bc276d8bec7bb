"""A worker process: makes its envs, then answers the parent until the pipe closes."""

import mmap
import os
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from actorlearner import imports, processes
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.pool import ending, infos, partial_reset
from actorlearner.envs.pool.gathered import Gathered
from actorlearner.envs.pool.host import Closers, Description, Host, NoSuchAttribute, Options, Seeds
from actorlearner.envs.pool.loop import Loop
from actorlearner.envs.pool.native import Native
from actorlearner.envs.pool.table import Layout, Table
from actorlearner.envs.pool.vec_env import HostedVecEnv, is_vec_env
from actorlearner.envs.registration import Registration
from actorlearner.errors import EnvFault, RunFailed, UsageError


@dataclass(frozen=True)
class Recipe:
    maker: EnvMaker
    registration: Registration
    autoreset_mode: AutoresetMode  # of plain envs
    for_sb3: bool  # a dict of info for each env, and SAME_STEP whatever the env's own mode


def serve(pipe: Connection) -> None:
    processes.seed_globals(None)
    worker = Worker(pipe)
    try:
        while True:
            pipe.send_bytes(worker.answer(pipe.recv_bytes()))
    except (EOFError, OSError):
        pass  # the parent has closed the pipe, or is gone
    finally:
        ending.close_all(worker.closers)


class Worker:
    """Each public method is a command of the parent's."""

    host: Host
    table: Table

    def __init__(self, pipe: Connection) -> None:
        self.closers: Closers = []
        self._pipe = pipe
        self._resets_in_part = False

    def answer(self, request: bytes) -> bytes:
        """The result and None, or None and the error for the parent to raise."""
        try:
            command, args = cloudpickle.loads(request)
            return cloudpickle.dumps((getattr(self, command)(*args), None))
        except Exception as error:
            kind = next((k for k in (UsageError, EnvFault, NoSuchAttribute) if isinstance(error, k)), None)
            told = kind(str(error)) if kind else RunFailed(f"an env raised an error:\n\n{traceback.format_exc()}")
            return cloudpickle.dumps((None, told))

    def make(self, recipe: Recipe, rows: range) -> Description:
        self._recipe, self._rows = recipe, rows
        self.host = self._batch() if recipe.maker.is_vectorised() else self._loop()
        if recipe.for_sb3 and self.host.description.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._do_without_filler_steps()
            return replace(self.host.description, autoreset_mode=AutoresetMode.SAME_STEP)
        return self.host.description

    def attach(self, layout: Layout, shared: bool) -> None:
        memory = None
        if shared:
            descriptor = recv_handle(self._pipe)
            memory = mmap.mmap(descriptor, layout.size)
            os.close(descriptor)
        self.table = Table(layout, self._rows, memory)

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None) -> tuple[Any, Any]:
        if mask is None and seeds[0] is not None:
            processes.seed_globals(seeds[0] + 2**31)  # apart from the stream of an env that is given this seed
        self.table.has_final.fill(False)
        if mask is not None and not mask.any():
            return self._results({})
        return self._results(self.host.reset(self.table, seeds, options, mask))

    def step(self, actions: list[np.ndarray]) -> tuple[Any, Any]:
        self.table.unpack_actions(actions)
        self.table.has_final.fill(False)
        if self._resets_in_part:
            assert isinstance(self.host, Native)
            return self._results(partial_reset.step_and_reset(self.host, self.table))
        return self._results(self.host.step(self.table))

    def ask(self, method: str, *args: Any) -> Any:
        return getattr(self.host, method)(*args)

    def _results(self, found: infos.Infos) -> tuple[Any, Any]:
        if not (found if isinstance(found, dict) else any(found)):
            return self.table.pack_results(), {}
        if self._recipe.for_sb3:
            sparse = {
                row: info for row, info in zip(self._rows, infos.per_env(found, len(self._rows)), strict=True) if info
            }
            return self.table.pack_results(), sparse
        return self.table.pack_results(), infos.batched(found, len(self._rows))

    def _loop(self) -> Loop:
        envs = []
        for _ in self._rows:
            envs.append(self._recipe.maker.one())
            self.closers.append(envs[-1].close)
        return Loop(envs, self._rows.start, self._recipe.autoreset_mode)

    def _batch(self) -> Host:
        count, name = len(self._rows), imports.name_of(self._recipe.maker.env)
        env = self._recipe.maker.vector(count)
        if hasattr(env, "close"):
            self.closers.append(env.close)
        if getattr(env, "num_envs", None) != count:
            raise UsageError(
                f"env {name} takes `num_envs`, but for num_envs={count} it returned a {type(env).__name__} with "
                f"num_envs={getattr(env, 'num_envs', None)}. Return a vector env of the size asked for."
            )
        if is_vec_env(env):
            return HostedVecEnv(env)
        gathered = isinstance(getattr(env, "unwrapped", env), SyncVectorEnv | AsyncVectorEnv)
        return Gathered(env, count) if gathered else Native(env, count)

    def _do_without_filler_steps(self) -> None:
        tried = self.host
        assert isinstance(tried, Native)
        self._resets_in_part = partial_reset.is_certain(tried)
        if self._resets_in_part:
            return
        self._resets_in_part = partial_reset.works(tried)
        while self.closers:
            self.closers.pop()()
        if self._resets_in_part:
            self.host = self._batch()
        elif self._recipe.maker.has_single_form():
            self.host = self._loop()
        else:
            raise UsageError(
                f"env {imports.name_of(self._recipe.maker.env)} ({type(tried.env).__name__}) is in "
                f"{tried.description.autoreset_mode.name} autoreset mode and does not honour `reset_mask`, so "
                "Stable-Baselines3 would train on steps that are no transitions. Make it with "
                'AutoresetMode.SAME_STEP, support reset(options={"reset_mask": ...}), or pass a factory of single envs.'
            )
