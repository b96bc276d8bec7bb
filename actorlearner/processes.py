"""Starts child processes: from a fork server on Linux, by spawn elsewhere."""

import gc
import multiprocessing.util
import os
import random
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import cloudpickle

_FORK_SERVER = sys.platform == "linux"
_context: Any = multiprocessing.get_context("forkserver" if _FORK_SERVER else "spawn")
_starting = threading.Lock()

# What a terminal or a scheduler sends to every process of a job. The parent decides what they mean.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def preload(*modules: str, pristine: bool = False) -> None:
    """Starts the fork server, if it is not running, and has it import `modules` while the caller goes on.

    A `pristine` process has run no code of the user's. It imports them itself, and the server is a copy of it, so
    that torch is in memory only once.
    """
    if _FORK_SERVER:
        from multiprocessing import forkserver

        _context.set_forkserver_preload(["actorlearner.forkserver", *modules])
        if pristine and "torch" not in sys.modules and threading.active_count() == 1:
            for module in modules:
                import_module(module)
            _fork_server(forkserver)
        with _starting, _without_main():
            forkserver.ensure_running()


def _fork_server(forkserver: Any) -> None:
    """What `ensure_running` does, with a fork in place of a new interpreter."""
    server, address = forkserver._forkserver, os.path.join(multiprocessing.util.get_temp_dir(), "server")
    if server._forkserver_pid or len(os.fsencode(address)) > 100:
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)  # in a folder that only this user may enter
        listener.listen()
        alive, ours = os.pipe()
        gc.freeze()
        if not (pid := os.fork()):
            try:
                os.close(ours)
                forkserver.main(listener.detach(), alive, ["actorlearner.forkserver"])
            finally:
                os._exit(0)
    os.close(alive)
    server._forkserver_address, server._forkserver_alive_fd, server._forkserver_pid = address, ours, pid


def start(target: Callable[..., None], *args: Any, name: str, handles: tuple[Any, ...] = ()) -> BaseProcess:
    """Runs `target(*handles, *args)` in a child that ignores STOP_SIGNALS and may have children of its own.

    `target` and `args` travel by cloudpickle, so they may be defined on the spot. `handles` are pipe ends and the
    like, which only multiprocessing can pass on.
    """
    payload = cloudpickle.dumps((target, args))
    process = _context.Process(target=_child, args=(payload, handles, dict(os.environ)), name=name, daemon=False)
    with _starting, _without_main():
        process.start()
    return process


def seed_globals(seed: int | None) -> None:
    """For envs and transforms that draw from them. Children of the fork server would all draw the same numbers."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed and seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(random.getrandbits(63))


def _child(payload: bytes, handles: tuple[Any, ...], environment: dict[str, str]) -> None:
    gc.freeze()  # or a collection would write to, and so copy, every page that is shared with the fork server
    for number in STOP_SIGNALS:
        # A handler and not SIG_IGN, which the programs that an env starts would inherit.
        signal.signal(number, lambda *_: None)
    os.environ.clear()
    os.environ.update(environment)  # the fork server's copy dates from its own start
    target, args = cloudpickle.loads(payload)
    target(*handles, *args)


@contextmanager
def _without_main() -> Iterator[None]:
    """Keeps children from running the user's script again, so that it needs no `__main__` guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
