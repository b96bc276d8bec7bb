"""The hook that saves checkpoints."""

import time
from typing import Any

from actorlearner.runs.hooks import Hook
from actorlearner.runs.progress import Progress
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.writer import RunWriter
from actorlearner.trainer import Trainer


class Checkpointer(Hook):
    """Saves by the clock and at each --checkpoint-epoch. Only rank 0 has a `writer`."""

    def __init__(self, progress: Progress, trainer: Trainer, reporter: Reporter, writer: RunWriter | None) -> None:
        self._progress = progress
        self._trainer = trainer
        self._reporter = reporter
        self._writer = writer
        self._saved_at = time.monotonic()
        self._saved_steps = progress.env_steps

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._progress.config.checkpoint_seconds

    def run(self, due: bool) -> None:
        progress, new_epoch = self._progress, self._starts_an_epoch()
        if not (new_epoch or (due and progress.env_steps > self._saved_steps)):
            return
        if progress.env_steps > self._reporter.env_steps:  # for the ranks' counts, and to find out a divergence first
            self._reporter.report()
        self._saved_at = time.monotonic()
        self._saved_steps = progress.env_steps
        if self._writer:
            with self._trainer.group.without_timeout():
                self._writer.save(self.state, progress.episodes.mean(), must=new_epoch)

    def save_last(self) -> None:
        """Saves at once. Rank 0 calls this alone, however the run has ended."""
        assert self._writer
        self._writer.save_last(self.state(), self._progress.episodes.mean(), self._starts_an_epoch())

    def _starts_an_epoch(self) -> bool:
        epoch = self._progress.config.checkpoint_epoch
        return epoch is not None and self._progress.env_steps // epoch > self._saved_steps // epoch

    def state(self) -> dict[str, Any]:
        return {"run": self._progress.state(), **self._trainer.state_dict()}
