"""Runs an adapter on a thread of its own, so that the caller can act on another batch while this one steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from actorlearner.envs.adapters.adapter import Adapter, Closers
from actorlearner.envs.adapters.infos import Infos
from actorlearner.envs.stalls import close_each
from actorlearner.spaces.observations import Leaf

Open = Callable[[Closers, Callable[[], None]], Adapter]


class ThreadedAdapter(Adapter):
    """Makes, steps and closes the envs on one thread. It gains where they release the GIL."""

    def __init__(self, open_adapter: Open, closers: Closers, on_progress: Callable[[], None]) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._closers: Closers = []
        # The caller's hook belongs to the caller's thread, so progress is noted here and passed on while it waits.
        self._report = on_progress
        self._moved = False
        # An executor's thread would keep the process from ending if an env were stuck.
        threading.Thread(target=self._serve, name="envs", daemon=True).start()
        closers.append(self._close)
        self._inner: Adapter = self._result(self._submit(lambda: open_adapter(self._closers, self._note_progress)))
        super().__init__(self._inner.size, self._inner.description, self._inner.for_training)

    def allocate(self, leaves: list[Leaf]) -> None:
        self._inner.allocate(leaves)
        self.arrays = self._inner.arrays

    def reset(self, *args: Any) -> Infos:  # type: ignore[override]
        self._inner.first_env = self.first_env
        return self._result(self._submit(lambda: self._inner.reset(*args)))

    def send(self, actions: Any) -> None:
        def step() -> Infos:
            self._inner.send(actions)
            return self._inner.recv()

        self._step = self._submit(step)

    def recv(self) -> Infos:
        return self._result(self._step)

    def ask(self, *question: Any) -> Any:  # type: ignore[override]
        return self._result(self._submit(lambda: self._inner.ask(*question)))

    def _close(self) -> None:
        closed = self._submit(lambda: close_each(self._closers))
        self._calls.put(None)
        closed.result()

    def _note_progress(self) -> None:
        self._moved = True

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, call))
        return future

    def _result(self, future: Future[Any]) -> Any:
        while not future.done() and not wait([future], timeout=0.1).done:
            if self._moved:
                self._moved = False
                self._report()
        return future.result()

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
