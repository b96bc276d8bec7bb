"""Keeps processes.json up to date."""

import os
import threading
import time

from actorlearner.algorithms.group import Group
from actorlearner.learner.hooks import Hook
from actorlearner.runs.writer import RunWriter

_GATHER_SECONDS = 0.5


class ProcessList(Hook):
    """Lists the ranks and every rank's local actors. All ranks make one together, and only rank 0 has a `writer`."""

    key = "processes"

    def __init__(self, group: Group, ranks: list[int], writer: RunWriter | None) -> None:
        self._group = group
        self._fixed = {"learner": os.getpid()} | ({"ranks": ranks} if group.size > 1 else {})
        self._writer = writer
        self._own: list[int] = []
        self._others: list[int] = []
        self._gathered = 0.0
        self._lock = threading.Lock()
        self._write()

    def set_actors(self, pids: list[int]) -> None:
        """Takes the process ids of this rank's actors, from any thread."""
        self._own = pids
        self._write()

    def is_due(self) -> bool:
        return self._group.size > 1 and time.monotonic() - self._gathered > _GATHER_SECONDS

    def run(self, due: bool) -> None:
        if due:
            self._gathered = time.monotonic()
            if (others := [pid for pids in self._group.gather(self._own)[1:] for pid in pids]) != self._others:
                self._others = others
                self._write()

    def _write(self) -> None:
        if self._writer:
            with self._lock:
                self._writer.note("processes.json", self._fixed | {"actors": self._own + self._others})
