"""Chooses and opens the back end that steps a batch of envs."""

import logging
import shlex
import threading
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from actorlearner import imports
from actorlearner.config import keywords
from actorlearner.config.schema import EnvConfig
from actorlearner.envs import atari
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.envpool import EnvPool
from actorlearner.envs.loop import LoopBatch
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.native import NativeBatch
from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces import Spaces

log = logging.getLogger(__name__)
CLOSE_SECONDS = 8.0


def maker_for(config: EnvConfig, offered: Mapping[str, Any] | None = None) -> EnvMaker:
    """`offered` is what a factory may ask for: rank, actor_id and device."""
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
    """`size` envs, not yet reset."""
    maker = maker_for(config, offered)
    frames = config.env_kwargs.get("stack_num", atari.FRAMES) if atari.is_atari(config.env) else 1
    backend, batch = config.env_backend, None
    if backend == "envpool":
        batch = NativeBatch(EnvPool(maker, size, seed), size, frames)
    elif backend == "process":
        from actorlearner.envs import ProcessVectorEnv

        workers = workers or (1 if maker.is_vectorised() else size)
        pool = ProcessVectorEnv(maker, workers, size // workers, autoreset_mode=AutoresetMode.SAME_STEP)
        batch = NativeBatch(pool, size, frames)
    elif backend != "sync" and maker.is_vectorised():
        batch = NativeBatch(maker.vector(size), size, frames)
    elif backend == "native":
        raise UsageError(
            f"env {imports.name_of(config.env)} has no vector form of its own (with these wrappers and keywords): "
            "use --env-backend sync or process."
        )
    opened: EnvBatch = batch or LoopBatch(maker.one, size, frames, on_progress)
    opened.terminal_on_life_loss, opened.on_progress = config.terminal_on_life_loss, on_progress
    return opened


def probe(config: EnvConfig, seed: int, offered: Mapping[str, Any] | None = None) -> Spaces:
    """The spaces of one env that is made for the purpose."""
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
    """Empty for an env that no command can name."""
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
