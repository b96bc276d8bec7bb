"""Steps a batch in a thread of its own, so that the caller can act on another batch meanwhile."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from actorlearner.envs.batch import EnvBatch, Step


class Overlapped:
    """Starts at `send` the work that a batch would do in `recv`. It gains where the env releases the GIL."""

    def __init__(self, batch: EnvBatch) -> None:
        self._batch = batch
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="envs")
        self._step: Future[Step] | None = None
        # The caller's hook belongs to the caller's thread, so progress is counted here and passed on from `recv`.
        self._report = batch.adapter.on_progress
        self._moved = False
        batch.adapter.on_progress = self._note_progress

    def _note_progress(self) -> None:
        self._moved = True

    def send(self, actions: Any) -> None:
        self._batch.send(actions)
        self._step = self._thread.submit(self._batch.recv)

    def recv(self) -> Step:
        assert self._step is not None
        while True:
            try:
                return self._step.result(timeout=0.1)
            except TimeoutError:
                if self._step.done():
                    return self._step.result()
                if self._moved:
                    self._moved = False
                    self._report()

    def finish(self) -> None:
        self._thread.shutdown()
