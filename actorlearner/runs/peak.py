"""Keeps the policy at the peak of the training return."""

import logging
import math
import os
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from actorlearner.runs.console import number
from actorlearner.runs.hooks import Hook
from actorlearner.runs.progress import Progress
from actorlearner.runs.saver import copied
from actorlearner.runs.writer import RunWriter
from actorlearner.trainer import Update

log = logging.getLogger(__name__)
_LEAST_EPISODES = 20  # the first to end are the shortest, and their mean says little


class Candidate(NamedTuple):
    state: dict[str, Any]
    version: int
    episodes: int


class PeakKeeper(Hook):
    """Copies the run's state whenever the mean return sets a record, for the saver to write before its next checkpoint.

    The mean trails the policy, which may have fallen already. So a copy is judged only once half a window of further
    episodes has ended, and actors have played with its weights.
    """

    key = "peak"

    def __init__(self, progress: Progress, state: Callable[[], dict[str, Any]], writer: RunWriter) -> None:
        self._progress = progress
        self._state = state
        self._writer = writer
        self._candidate: Candidate | None = None
        self._acted_version = -1
        self._episodes = progress.episodes.count
        self._lowest = math.inf
        self._noise = 0.0  # the standard error of the peak

    def record(self, update: Update) -> None:
        self._acted_version = update.batch.version

    def run(self, due: bool) -> None:
        episodes, window = self._progress.episodes, self._progress.config.episode_window
        if (
            self._writer.saver.judge
            or episodes.count == self._episodes
            or episodes.count < min(window, _LEAST_EPISODES)
        ):
            return
        self._episodes = episodes.count
        score, candidate = episodes.mean() or 0.0, self._candidate
        self._lowest = min(self._lowest, score)
        is_record = score > self._writer.saver.best_score
        if candidate and episodes.count >= candidate.episodes + window / 2 and self._acted_version >= candidate.version:
            self._candidate = None
            if is_record:
                self._writer.keep_peak(candidate.state, score)
                self._noise = episodes.standard_error()
        if is_record and not self._candidate:
            self._candidate = Candidate(copied(self._state()), self._progress.version, episodes.count)

    def warn_of_a_fall(self) -> None:
        """Warns if the run has lost much of what it had gained, by more than chance explains."""
        episodes, saver = self._progress.episodes, self._writer.saver
        if (last := episodes.mean()) is None or (best := saver.best) is None or saver.judge:
            return
        if self._progress.env_calls:  # a curriculum lowers the return on purpose
            return
        peak, noise = saver.best_score, math.hypot(self._noise, episodes.standard_error())
        if peak - last > max((peak - min(self._lowest, last)) / 4, 5 * noise, abs(peak) / 50):
            log.warning(
                f"the mean return ended at {number(last)}, far below its peak of {number(peak)}. For the best policy, "
                f"run `actorlearner eval {shlex.quote(os.fspath(self._writer.folder.path))} --best`, "
                f"or call load_policy({str(best)!r})."
            )
