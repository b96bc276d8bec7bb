"""Chooses and opens the back end that steps a batch of envs."""

import logging
import shlex
import threading
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from gymnasium.vector import AutoresetMode

from actorlearner import imports
from actorlearner.config import keywords
from actorlearner.config.schema import EnvConfig
from actorlearner.envs import atari
from actorlearner.envs.adapters.adapter import Adapter, Closers
from actorlearner.envs.adapters.opening import open_plain, open_vector
from actorlearner.envs.adapters.vector import VectorAdapter
from actorlearner.envs.batch import EnvBatch, close_all
from actorlearner.envs.envpool import EnvPool
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.pool.pool import WorkerPool
from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces import MaskSource, Spaces

log = logging.getLogger(__name__)
CLOSE_SECONDS = 8.0


def maker_for(config: EnvConfig, offered: Mapping[str, Any] | None = None) -> EnvMaker:
    """Returns the maker of a config's envs. `offered` is what a factory may ask for: rank, actor_id and device."""
    if config.env is None:
        raise UsageError("no env was named. Give --env, or a preset: `actorlearner presets` lists them.")
    keywords.require_whole(config.env_kwargs, "env_kwargs")
    keywords.require_whole([each for each in config.wrappers if not isinstance(each, str)], "wrappers")
    offered = {"rank": 0, "actor_id": 0, "device": "cpu", **(offered or {})}
    source: Any = config.env
    return EnvMaker(source, config.env_kwargs, config.wrappers, offered, config.sticky_actions, config.env_threads)


def open_batch(
    config: EnvConfig,
    size: int,
    seed: int,
    offered: Mapping[str, Any] | None = None,
    workers: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> EnvBatch:
    """Makes `size` envs, which are not yet reset."""
    maker, backend = maker_for(config, offered), config.env_backend
    closers: Closers = []
    adapter: Adapter
    try:
        if backend == "envpool":
            adapter = VectorAdapter(EnvPool(maker, size, seed), size, for_training=True)
            closers.append(adapter.env.close)
        elif backend == "process":
            workers = workers or (1 if maker.is_vectorised() else size)
            adapter = WorkerPool(maker, workers, size // workers, AutoresetMode.SAME_STEP, "training")
            closers.append(adapter.close)
        elif backend != "sync" and maker.is_vectorised():
            adapter = open_vector(maker, size, closers, for_training=True)
        elif backend == "native":
            raise UsageError(
                f"env {maker.name} has no vector form of its own (with these wrappers and keywords): "
                "use --env-backend sync or process."
            )
        else:
            adapter = open_plain(maker, size, closers, AutoresetMode.SAME_STEP, True, on_progress)
        adapter.on_progress = on_progress
        return EnvBatch(adapter, _spaces_of(adapter, config), closers, config.terminal_on_life_loss)
    except BaseException:
        close_all(closers)
        raise


def _spaces_of(adapter: Adapter, config: EnvConfig) -> Spaces:
    """Describes the envs by questions that every adapter answers, so that all back ends describe an env alike."""
    frames = config.env_kwargs.get("stack_num", atari.FRAMES) if atari.is_atari(config.env) else 1
    if adapter.ask("has_attr", [0], "stack_size")[0]:  # Gymnasium's FrameStackObservation
        stack_size = adapter.ask("get_attr", [0], "stack_size")[0]
        frames = int(stack_size) if isinstance(stack_size, Integral) and int(stack_size) > 0 else frames
    mask: MaskSource = "method" if adapter.ask("has_attr", [0], "action_masks")[0] else None
    return Spaces(adapter.description.observation_space, adapter.description.action_space, mask, frames)


def probe(config: EnvConfig, seed: int, offered: Mapping[str, Any] | None = None) -> Spaces:
    """Returns the spaces of one env that is made for the purpose."""
    waiting = threading.Timer(10, log.warning, [f"waiting for env {imports.name_of(config.env)} to start and reset"])
    waiting.daemon = True
    waiting.start()
    try:
        batch = open_batch(config, 1, seed, offered)
        try:
            batch.reset(seed)
        except UsageError:
            raise
        except EnvFault as error:
            raise EnvFault(f"{error}{check_hint(config)}") from None
        except Exception:
            # Only masks in `info` depend on it. If it fails in actors too, the run reports it with its traceback.
            log.debug("the env's first reset failed", exc_info=True)
        finally:
            close_in_time(batch.close)
        return batch.spaces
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


def close_in_time(close: Callable[[], None]) -> None:
    closing = threading.Thread(target=close, name="closing envs", daemon=True)
    closing.start()
    closing.join(CLOSE_SECONDS)
    if closing.is_alive():
        log.warning(f"an env did not close within {CLOSE_SECONDS:g} s; going on without it")
