"""Runs an adapter on a thread of its own, so that the caller can act on another batch while this one steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from actorlearner.data.spaces.observations import Leaf
from actorlearner.envs.adapters.adapter import Adapter, Closers, Options, Seeds
from actorlearner.envs.adapters.infos import Infos
from actorlearner.envs.stalls import close_each

Open = Callable[[Closers, Callable[[], None]], Adapter]
Result = TypeVar("Result")


class ThreadedAdapter(Adapter):
    """Makes, steps and closes the envs on one thread. It gains where they release the GIL."""

    def __init__(self, open_adapter: Open, closers: Closers, on_progress: Callable[[], None]) -> None:
        self._calls: SimpleQueue[tuple[Future, Callable[[], object]] | None] = SimpleQueue()
        self._closers: Closers = []
        # The caller's hook belongs to the caller's thread, so progress is noted here and passed on while it waits.
        self._report = on_progress
        self._moved = False
        # An executor's thread would keep the process from ending if an env were stuck.
        threading.Thread(target=self._serve, name="envs", daemon=True).start()
        closers.append(self._close)
        self._inner: Adapter = self._result(self._submit(lambda: open_adapter(self._closers, self._note_progress)))
        super().__init__(self._inner.size, self._inner.description)

    def allocate(self, leaves: list[Leaf]) -> None:
        self._inner.allocate(leaves)
        self.arrays = self._inner.arrays

    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> Infos:
        self._inner.first_env = self.first_env
        return self._result(self._submit(lambda: self._inner.reset(seeds, options, mask)))

    def send(self, actions: object) -> None:
        def step() -> Infos:
            self._inner.send(actions)
            return self._inner.recv()

        self._step = self._submit(step)

    def recv(self) -> Infos:
        return self._result(self._step)

    def ask(self, question: str, rows: list[int] | None, *args: object) -> object:
        return self._result(self._submit(lambda: self._inner.ask(question, rows, *args)))

    def _close(self) -> None:
        closed = self._submit(lambda: close_each(self._closers))
        self._calls.put(None)
        closed.result()

    def _note_progress(self) -> None:
        self._moved = True

    def _submit(self, call: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, call))
        return future

    def _result(self, future: Future[Result]) -> Result:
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
