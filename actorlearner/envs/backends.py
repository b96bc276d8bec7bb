"""Chooses and opens the back end that steps a batch of envs."""

import logging
import os
import shlex
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral

from actorlearner.config import imports, keywords
from actorlearner.config.schema import ActorConfig, EnvConfig
from actorlearner.data.spaces import MaskSource, Spaces
from actorlearner.envs import normalising, sharing
from actorlearner.envs.adapters.adapter import Adapter, Closers
from actorlearner.envs.adapters.factory import open_envs
from actorlearner.envs.adapters.threaded import ThreadedAdapter
from actorlearner.envs.adapters.vector import VectorAdapter
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.pool.pool import WorkerPool
from actorlearner.envs.stalls import CLOSE_SECONDS, InlineGuard, close_in_time, exit_as_failure
from actorlearner.envs.suites import EnvPool, maker_of
from actorlearner.errors import EnvFault, RunFailed, UsageError

log = logging.getLogger(__name__)
PROBES = 2  # the envs that are tried before a run have the first numbers as their `env_index`
_LIBRARY_ENVS = ("gymnasium.envs.", "ale_py.")  # modules whose envs are known to keep their state to themselves


def maker_for(config: EnvConfig, offered: Mapping[str, object] | None = None) -> EnvMaker:
    """Returns the maker of a config's envs. `offered` is what a factory may ask for."""
    if config.env is None:
        raise UsageError("no env was named. Give --env, or a preset: `actorlearner presets` lists them.")
    kwargs = keywords.usable(config.env_kwargs, "env_kwargs")
    wrappers = [each if isinstance(each, str) else keywords.usable(each, "wrappers") for each in config.wrappers]
    offered = {"rank": 0, "actor_id": 0, "device": "cpu", "env_index": 0, **(offered or {})}
    return maker_of(config.env, kwargs, wrappers, offered, config.sticky_actions, config.env_threads)


def open_batch(
    config: EnvConfig,
    size: int,
    seed: int,
    offered: Mapping[str, object] | None = None,
    workers: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
    overlap: bool = False,
) -> EnvBatch:
    """Makes `size` envs, which are not yet reset. With `overlap` they work between `send` and `recv`."""
    maker = maker_for(config, offered)
    backend = config.env_backend
    if backend == "native" and not maker.is_vectorised():
        raise UsageError(
            f"env {maker.name} has no vector form of its own (with these wrappers and keywords): "
            "use --env-backend sync or process."
        )

    def opener(closers: Closers, on_progress: Callable[[], None]) -> Adapter:
        if backend == "envpool":
            env = EnvPool(maker, size, seed)
            closers.append(env.close)
            return VectorAdapter(env, size, for_training=True, has_halves=True)
        if backend == "process":
            count = workers or (1 if maker.is_vectorised() else size)
            pool = WorkerPool(maker, count, size // count, open_envs)
            closers.append(partial(pool.close, CLOSE_SECONDS))
            return pool
        return open_envs(maker, size, closers, on_progress=on_progress, plain=backend == "sync")

    has_own_threads = backend != "sync" and maker.steps_in_own_threads
    threaded = overlap and not has_own_threads and backend not in ("process", "envpool")
    closers: Closers = [partial(_return_to, os.getcwd())]
    try:
        adapter = ThreadedAdapter(opener, closers, on_progress) if threaded else opener(closers, on_progress)
        return EnvBatch(adapter, spaces_of(adapter, maker, config), closers, config.terminal_on_life_loss)
    except BaseException:
        close_in_time(closers)
        raise


def alone(config: EnvConfig) -> EnvConfig:
    """Returns the config for one env whose episodes follow from the arguments of `reset`, whoever plays them."""
    with suppress(UsageError):  # only its back end knows this env
        if (maker := maker_for(config)).has_single_form() and (
            config.env_backend != "process" or maker.is_vectorised()
        ):
            return replace(config, env_backend="sync", env_workers=None)
    return replace(config, env_workers=None)


def _return_to(folder: str) -> None:
    """Undoes an env's `os.chdir`, so that the user's relative paths mean what they did."""
    with suppress(OSError):
        os.chdir(folder)


def spaces_of(adapter: Adapter, maker: EnvMaker, config: EnvConfig) -> Spaces:
    """Describes the envs by questions that every adapter answers, so that all back ends describe an env alike."""
    frames = maker.stacked_frames
    if adapter.ask("has_attr", [0], "stack_size")[0]:  # Gymnasium's FrameStackObservation
        stack_size = adapter.ask("get_attr", [0], "stack_size")[0]
        frames = int(stack_size) if isinstance(stack_size, Integral) and int(stack_size) > 0 else frames
    mask: MaskSource = "method" if adapter.ask("has_attr", [0], "action_masks")[0] else None
    description = adapter.description
    return Spaces(description.observation_space, description.action_space, mask, frames, **config.room)


def probe(config: EnvConfig, seed: int, offered: Mapping[str, object] | None = None) -> Spaces:
    """Returns the spaces of one env that is made for the purpose, and refuses an env that would spoil the run."""
    with starting(config), closing(open_batch(config, 1, seed, offered)) as batch:
        if problem := next(normalising.problems(batch.adapter, imports.name_of(config.env)), None):
            raise UsageError(problem)
        if notice := left_out_notice(batch):
            log.info(notice)
        try:
            batch.reset(seed)
        except UsageError:
            raise
        except EnvFault as error:
            raise EnvFault(f"{error}{check_hint(config)}") from None
        except Exception:
            # Only masks in `info` depend on it. If it fails in actors too, the run reports it with its traceback.
            log.debug("the env's first reset failed", exc_info=True)
        else:
            _refuse_sharing(config, overwriting_problem(config, batch, offered))
        if batch.adapter.ask("has_attr", [0], "duration_key")[0]:
            batch.spaces.duration_key = batch.adapter.ask("get_attr", [0], "duration_key")[0]
        return batch.spaces


def left_out_notice(batch: EnvBatch) -> str | None:
    if not (names := batch.adapter.description.left_out):
        return None
    return f"left out of the env, so that returns are in its own units: {', '.join(names)}. See --normalise-rewards."


def overwriting_problem(config: EnvConfig, first: EnvBatch, offered: Mapping[str, object] | None = None) -> str | None:
    """Returns a message if another copy of an env that has been reset opens a file that this one is writing."""
    if not (files := first.adapter.ask("examine", [0], sharing.written_by)[0]):
        return None
    try:
        with closing(open_batch(config, 1, 0, {**(offered or {}), "env_index": first.size})) as second:
            second.reset(0)
            others = second.adapter.ask("examine", [0], sharing.written_by)[0]
    except Exception:  # the run itself reports an env's faults, with more to say about them
        log.debug("the trial of two copies of the env failed", exc_info=True)
        return None
    shared = [name for file, (name, holder) in files.items() if file in others and others[file][1] != holder]
    if not shared:
        return None
    return (
        f"every copy of env {imports.name_of(config.env)} opens {', '.join(shared)} for writing, and a run makes "
        "several copies, which would overwrite each other's lines. Give the env a parameter `env_index`, which gets "
        'another number in each copy, and put that in the file\'s name. Or open the file with mode "a", to append.'
    )


def methods_of(config: EnvConfig, names: Sequence[str], seed: int) -> dict[str, object]:
    """Returns those of the named methods that an env or its wrappers have, of a copy that has been reset and closed.

    That copy is a plain Gymnasium env if there is such a form, whichever back end steps the others.
    """
    try:
        single = maker_for(config).has_single_form()
    except UsageError:  # only its back end knows this env
        return {}
    config = replace(config, env_backend="sync" if single else "auto", env_workers=None)
    with starting(config), closing(open_batch(config, 1, seed)) as batch:
        batch.reset(seed)
        ask = batch.adapter.ask
        return {name: ask("get_attr", [0], name)[0] for name in names if ask("has_attr", [0], name)[0]}


def require_separate_copies(config: EnvConfig, size: int, timeout: float = ActorConfig.actor_timeout) -> None:
    """Refuses an env whose copies disturb each other."""
    _refuse_sharing(config, sharing_problem(config, size, timeout))


def _refuse_sharing(config: EnvConfig, problem: str | None) -> None:
    """Raises a problem, or only warns of it if the user has asked for the sync back end."""
    if problem:
        if config.env_backend != "sync":
            raise UsageError(f"{problem} If the sharing is meant, give --env-backend sync.")
        log.warning(problem)


def sharing_problem(config: EnvConfig, size: int, timeout: float = ActorConfig.actor_timeout) -> str | None:
    """Returns a message if the back end would put several of `size` envs in one process, and they share their state.

    The trial is given up if a copy takes `timeout` seconds to reset or to step.
    """
    maker, backend = maker_for(config), config.env_backend
    if size <= ((config.env_workers or size) if backend == "process" else 1) or backend in ("envpool", "tensor"):
        return None
    if not maker.has_single_form() or (backend != "sync" and maker.is_vectorised()):
        return None
    config = replace(config, env_backend="sync", terminal_on_life_loss=False)
    try:
        if imports.name_of(maker.factory()).startswith(_LIBRARY_ENVS):
            return None
        with (
            starting(config, "be tried for shared state in two more copies, which --env-backend process skips"),
            closing(InlineGuard(maker.name, lambda: 0, log.warning)) as guard,
            closing(open_batch(config, 1, 0, {"env_index": 0}, on_progress=guard.beat)) as first,
            closing(open_batch(config, 1, 0, {"env_index": 1}, on_progress=guard.beat)) as second,
            guard.watching(timeout),
        ):
            if not sharing.disturbs(first, second):
                return None
    except Exception as error:  # the run itself reports an env's faults, with more to say about them
        level = logging.WARNING if type(error) is RunFailed else logging.DEBUG  # a hang has cost the user time
        log.log(level, f"copies of env {maker.name} could not be tried for shared state: {error}")
        return None
    return (
        f"copies of env {maker.name} in one process share their state: stepping one changed what another gave, so "
        "a policy would learn from wrong steps. Give each its own process with --env-backend process (and no "
        "--env-workers), or keep the state on `self` and not in a class attribute, a global or one simulator."
    )


@contextmanager
def starting(config: EnvConfig, task: str = "start and reset") -> Iterator[None]:
    """Says what is being waited for if it takes long."""
    name = imports.name_of(config.env)
    waiting = threading.Timer(10, log.warning, [f"waiting for env {name} to {task}"])
    waiting.daemon = True
    waiting.start()
    try:
        with exit_as_failure(name):
            yield
    finally:
        waiting.cancel()


def check_hint(config: EnvConfig) -> str:
    """Returns the advice to run `check`, or nothing for an env that no command can name."""
    if (name := imports.name_of(config.env)).startswith(imports.UNIMPORTABLE):
        return ""
    same = (
        ", with the same env options," if config.env_kwargs or config.wrappers or config.env_backend != "auto" else ""
    )
    return f"\nRun `actorlearner check --env {shlex.quote(name)}`{same} to see this without training."
