"""Hooks do what happens now and then in a run. Each keeps its own state."""

import logging
import time
from collections.abc import Callable, Sequence

from actorlearner.actor.profiles import Profile
from actorlearner.learner.progress import Decision, Progress
from actorlearner.learner.trainer import Update

log = logging.getLogger(__name__)


class Hook:
    """Does nothing. A hook that talks to other ranks must be in the same place in every rank's list."""

    key: str  # names the hook to the other ranks; no two hooks of a rank share one

    def is_due(self) -> bool:
        """Says by this rank's clock whether it is time. Rank 0's answer is what `run` is given on every rank."""
        return False

    def record(self, update: Update) -> None:
        """Sees an update, before the run has counted it."""

    def run(self, due: bool) -> None:
        """Is called after each round but the last."""

    def finish(self) -> None:
        """Is called once the run has stopped, unless by an error."""


class Hooks:
    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = {hook.key: hook for hook in hooks}
        if len(self._hooks) < len(hooks):
            raise ValueError(f"two hooks share a key: {[hook.key for hook in hooks]}.")

    def due(self) -> list[str]:
        return [name for name, hook in self._hooks.items() if hook.is_due()]

    def record(self, update: Update) -> None:
        for hook in self._hooks.values():
            hook.record(update)

    def run(self, decision: Decision) -> None:
        for name, hook in self._hooks.items():
            hook.run(name in decision.due)

    def finish(self) -> None:
        for hook in self._hooks.values():
            hook.finish()


class Profiling(Hook):
    key = "profile"

    def __init__(self, profile: Profile, progress: Progress) -> None:
        self._profile = profile
        self._progress = progress

    def run(self, due: bool) -> None:
        if self._progress.clock.started:
            self._profile.at(self._progress.version)


class WaitingNotice(Hook):
    """Says what the learner waits for when no batch comes, at intervals that double."""

    key = "waiting"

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
