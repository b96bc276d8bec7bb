"""Hooks do what happens now and then in a run. Each keeps its own state."""

import logging
import time
from collections.abc import Callable

from actorlearner.actor.profiles import Profile
from actorlearner.learner.progress import Progress
from actorlearner.learner.trainer import Update

log = logging.getLogger(__name__)


class Hook:
    """Does nothing. A hook that talks to other ranks must be in the same place in every rank's list.

    The ranks know a hook by the name of its class.
    """

    def is_due(self) -> bool:
        """Says by this rank's clock whether it is time. Rank 0's answer is what `run` is given on every rank."""
        return False

    def record(self, update: Update) -> None:
        """Sees an update, before the run has counted it."""

    def run(self, due: bool) -> None:
        """Is called after each round but the last."""

    def finish(self) -> None:
        """Is called once the run has stopped, unless by an error."""


Hooks = list[Hook]


class Profiling(Hook):
    def __init__(self, profile: Profile, progress: Progress) -> None:
        self._profile = profile
        self._progress = progress

    def run(self, due: bool) -> None:
        if self._progress.clock.started:
            self._profile.at(self._progress.version)


class WaitingNotice(Hook):
    """Says what the learner waits for when no batch comes, at intervals that double."""

    def __init__(self, actors: Callable[[], int]) -> None:
        self._actors = actors
        self._last_update = time.monotonic()
        self._patience = 5.0

    def record(self, update: Update) -> None:
        self._last_update = time.monotonic()
        self._patience = 5.0

    def run(self, due: bool) -> None:
        if (waited := time.monotonic() - self._last_update) > self._patience:
            self._patience = 2 * waited
            count = self._actors()
            who = f"{count} connected actor{'s' * (count > 1)}" if count else "actors: no actors are connected"
            log.info(f"waiting for a batch of rollouts from {who} ({waited:.0f} s so far)")
