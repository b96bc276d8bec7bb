"""Worker processes and their table, as one batch of envs. The Gymnasium and SB3 interfaces are thin layers on it."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import TimeoutError
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode

from actorlearner.envs.make import EnvMaker
from actorlearner.envs.pool import memory
from actorlearner.envs.pool.host import Description, Options, Seeds
from actorlearner.envs.pool.infos import Info
from actorlearner.envs.pool.table import Layout, Table
from actorlearner.envs.pool.worker import Recipe
from actorlearner.envs.pool.workers import Workers
from actorlearner.envs.registration import Registration
from actorlearner.errors import EnvFault, UsageError

EnvSource = str | Callable[..., Any] | EnvMaker


class Pool:
    """`reset` and `step_wait` leave their arrays in `table`, and return each worker's infos."""

    description: Description
    table: Table

    def __init__(
        self, env: EnvSource, num_workers: int, envs_per_worker: int, mode: AutoresetMode, *, for_sb3: bool
    ) -> None:
        for name, count in (("num_workers", num_workers), ("envs_per_worker", envs_per_worker)):
            if not isinstance(count, Integral) or count < 1:
                raise UsageError(f"{name} is {count!r}. Give a whole number of 1 or more.")
        self.envs_per_worker, self.num_envs = int(envs_per_worker), int(num_workers * envs_per_worker)
        self._slices = [slice(first, first + envs_per_worker) for first in range(0, self.num_envs, envs_per_worker)]
        self._stepping, self._needs_reset = False, True
        recipe = _recipe(env, mode, for_sb3)
        self.workers = Workers(num_workers)
        try:
            self._make_envs(recipe)
            self._share_table()
        except BaseException:
            self.close()
            raise

    def _make_envs(self, recipe: Recipe) -> None:
        self._send("make", [(recipe, range(rows.start, rows.stop)) for rows in self._slices])
        descriptions = self.workers.receive()
        self.description = descriptions[0]
        for rows, other in zip(self._slices, descriptions, strict=True):
            self.description.require_same_spaces(other, rows.start)

    def _share_table(self) -> None:
        layout = Layout(self.description.observation_space, self.description.action_space, self.num_envs)
        descriptor = shared = None
        try:
            try:
                descriptor = memory.reserve(layout.size)
                shared = mmap.mmap(descriptor, layout.size)
            except OSError as error:
                warnings.warn(
                    f"could not reserve {layout.size / 1e6:.1f} MB of shared memory ({error}), so the env workers "
                    "use pipes, which are slower. Free some memory or use fewer envs.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            arguments = dict.fromkeys(range(len(self._slices)), (layout, shared is not None))
            self.workers.send("attach", arguments, None if shared is None else descriptor)
            self.workers.receive()
        finally:
            if descriptor is not None:
                os.close(descriptor)
        self.table = Table(layout, range(self.num_envs), shared)

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> list[Info]:
        """Resets the envs in `mask`, or all. A step under way is dropped."""
        for name, given in (("seeds", seeds), ("options", options)):
            if len(given) != self.num_envs:
                raise UsageError(f"there are {len(given)} {name} for {self.num_envs} envs. Give one for each.")
        if mask is not None and self._needs_reset:
            raise ResetNeeded("a `reset_mask` needs running envs. Reset all of them first.")
        self._stepping, self._needs_reset = False, True
        self._send("reset", [(seeds[s], options[s], None if mask is None else mask[s]) for s in self._slices])
        return self._results(None)

    def step_async(self, actions: Any) -> None:
        self._require_idle("step")
        self.workers.settle()
        if self._needs_reset:
            raise ResetNeeded("the envs have not been reset since they were made, or since an error. Call reset().")
        try:
            self.table.actions.write(actions)
        except EnvFault as error:
            raise UsageError(str(error)) from None
        self._needs_reset = True  # until every worker has finished this step
        self._send("step", [(self.table.pack_actions(rows),) for rows in self._slices])
        self._stepping = True

    def step_wait(self, timeout: float | None = None) -> list[Info]:
        if not self._stepping:
            self.workers.settle()
            raise NoAsyncCallError("no step is under way. Call step_async first.", "step")
        try:
            infos = self._results(timeout)
        except Exception as error:
            self._stepping = isinstance(error, TimeoutError)
            raise
        self._stepping = False
        return infos

    def ask(self, method: str, envs: Iterable[int] | None, *args: Any) -> list[Any]:
        """The answers of a `Host` method for `envs`, or for all, in the order asked."""
        self._require_idle(method)
        chosen = self._chosen(envs)
        groups = self._by_worker(chosen)
        self.workers.send("ask", {index: (method, rows, *args) for index, (rows, _) in groups.items()})
        answers = [None] * len(chosen)
        for index, reply in zip(sorted(groups), self.workers.receive(), strict=True):
            for place, answer in zip(groups[index][1], reply, strict=False):
                answers[place] = answer
        return answers

    def set_attr(self, envs: Iterable[int] | None, name: str, values: Sequence[Any]) -> None:
        self._require_idle("set_attr")
        chosen = self._chosen(envs)
        if len(values) != len(chosen):
            raise UsageError(f"there are {len(values)} values of {name!r} for {len(chosen)} envs. Give one for each.")
        groups = self._by_worker(chosen).items()
        self.workers.send("ask", {i: ("set_attr", rows, name, [values[p] for p in at]) for i, (rows, at) in groups})
        self.workers.receive()

    def close(self, timeout: float | None = None) -> None:
        self._stepping = False
        try:
            self.workers.close(timeout)
        finally:
            vars(self).pop("table", None)  # unmaps the shared memory

    def _send(self, command: str, arguments: list[tuple[Any, ...]]) -> None:
        self.workers.send(command, dict(enumerate(arguments)))

    def _results(self, timeout: float | None) -> list[Info]:
        replies = self.workers.receive(timeout)
        for rows, (packed, _) in zip(self._slices, replies, strict=True):
            self.table.unpack_results(rows, packed)
        self._needs_reset = False
        return [infos for _, infos in replies]

    def _chosen(self, envs: Iterable[int] | None) -> Sequence[int]:
        every = range(self.num_envs)
        try:
            return every if envs is None else [every[env] for env in envs]
        except IndexError:
            raise IndexError(f"indices {envs} reach beyond the {self.num_envs} envs.") from None

    def _by_worker(self, envs: Sequence[int]) -> dict[int, tuple[list[int], list[int]]]:
        """For each worker concerned, its own rows and their places in `envs`."""
        groups: dict[int, tuple[list[int], list[int]]] = {}
        for place, env in enumerate(envs):
            rows, places = groups.setdefault(env // self.envs_per_worker, ([], []))
            rows.append(env % self.envs_per_worker)
            places.append(place)
        return groups

    def _require_idle(self, wanted: str) -> None:
        if self._stepping:
            raise AlreadyPendingCallError(f"cannot {wanted} while a step is under way. Call step_wait first.", "step")


def _recipe(env: EnvSource, mode: AutoresetMode, for_sb3: bool) -> Recipe:
    if not isinstance(env, str | EnvMaker) and not callable(env):
        raise UsageError(
            f"env is a {type(env).__name__}, but each worker must make its own. "
            "Give a Gymnasium id, an import path, or a function that returns an env."
        )
    maker = env if isinstance(env, EnvMaker) else EnvMaker(env)
    maker.is_vectorised()  # a wrong name fails here, before any process starts
    return Recipe(maker, Registration(maker.env), mode, for_sb3)
