"""Decides when a checkpoint is due."""

import time

from actorlearner.learner.hooks import Hook
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.saver import Saver


class Checkpointing(Hook):
    """Saves by the clock and at each --checkpoint-epoch. Only rank 0 has a `saver`."""

    key = "checkpoint"

    def __init__(self, reporter: Reporter, saver: Saver | None) -> None:
        self._reporter = reporter
        self._saver = saver
        self._progress = reporter.progress
        self._saved_at = time.monotonic()
        self._saved_steps = self._progress.env_steps

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._progress.config.checkpoint_seconds

    def run(self, due: bool) -> None:
        progress = self._progress
        new_epoch = progress.has_passed(progress.config.checkpoint_epoch, self._saved_steps)
        if new_epoch or (due and progress.env_steps > self._saved_steps):
            self._reporter.catch_up()
            self._saved_at = time.monotonic()
            self._saved_steps = progress.env_steps
            if self._saver:
                with self._reporter.group.without_timeout():
                    self._saver.save_later(new_epoch)
