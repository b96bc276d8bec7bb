"""Saves checkpoints when they are due."""

import time
from pathlib import Path
from typing import Any

from actorlearner.runs import checkpoints
from actorlearner.runs.hooks import Hook
from actorlearner.runs.league import League
from actorlearner.runs.progress import Progress
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.saver import copied
from actorlearner.runs.writer import RunWriter
from actorlearner.trainer import Trainers


class Checkpointer:
    """Saves the run as it is. Only rank 0 has a `writer`."""

    def __init__(self, progress: Progress, trainers: Trainers, writer: RunWriter | None, league: League | None) -> None:
        self._progress = progress
        self._trainers = trainers
        self._writer = writer
        self._league = league
        self.saved_at = time.monotonic()
        self.saved_steps = progress.env_steps

    def save_in_background(self) -> None:
        new_epoch = self.starts_an_epoch()
        self.saved_at = time.monotonic()
        self.saved_steps = self._progress.env_steps
        if self._writer and (new_epoch or not self._writer.saver.busy):  # the last may still be being written
            with self._trainers.group.without_timeout():
                self._writer.saver.save_later(self._judged_state(), new_epoch)

    def save_last(self) -> None:
        """Saves at once. Rank 0 calls this alone, however the run has ended."""
        assert self._writer
        self._writer.saver.save_now(self._judged_state(), self.starts_an_epoch())

    def save_and_keep(self) -> Path:
        """Saves at once a checkpoint that is never deleted. Rank 0 calls this alone."""
        assert self._writer
        self._writer.saver.save_now(self._judged_state(), epoch=True)
        return checkpoints.listed(self._writer.folder.path)[self._progress.env_steps]

    def starts_an_epoch(self) -> bool:
        epoch = self._progress.config.checkpoint_epoch
        return epoch is not None and self._progress.env_steps // epoch > self.saved_steps // epoch

    def _judged_state(self) -> dict[str, Any]:
        """Returns the state, once the judge has seen its training return."""
        assert self._writer
        judge = self._writer.judge
        judge.task_moves = bool(self._progress.env_calls)
        if judge.source == "training" and (entry := self._progress.entry(self._writer.training)):
            judge.offer(entry, self.light_copy)
        return self._state()

    def _state(self) -> dict[str, Any]:
        assert self._writer
        league = {"league": self._league.state_dict()} if self._league else {}
        return {
            "options": self._writer.options,
            "run": self._progress.state(),
            "policies": self._trainers.state_dict(),
            **league,
        }

    def light_copy(self) -> dict[str, Any]:
        """Returns a copy of the state without the replay buffer, which is too large to copy often."""
        state = self._state()
        for policy in state["policies"].values():
            policy["feed"].pop("buffer", None)
        return copied(state)


class Checkpointing(Hook):
    """Saves by the clock and at each --checkpoint-epoch."""

    key = "checkpoint"

    def __init__(self, checkpointer: Checkpointer, reporter: Reporter) -> None:
        self._checkpointer = checkpointer
        self._reporter = reporter
        self._progress = reporter.progress

    def is_due(self) -> bool:
        return time.monotonic() - self._checkpointer.saved_at >= self._progress.config.checkpoint_seconds

    def run(self, due: bool) -> None:
        checkpointer = self._checkpointer
        if checkpointer.starts_an_epoch() or (due and self._progress.env_steps > checkpointer.saved_steps):
            self._reporter.catch_up()
            checkpointer.save_in_background()
