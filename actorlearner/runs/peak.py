"""Puts the policy at the peak of the training return before the judge."""

from collections.abc import Callable
from typing import Any, NamedTuple

from actorlearner.runs.conditions import Conditions
from actorlearner.runs.hooks import Hook
from actorlearner.runs.judge import Judge
from actorlearner.runs.progress import Progress
from actorlearner.trainer import Update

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

    def __init__(
        self, progress: Progress, copy_state: Callable[[], dict[str, Any]], judge: Judge, conditions: Conditions
    ) -> None:
        self._progress = progress
        self._copy_state = copy_state
        self._judge = judge
        self._conditions = conditions
        self._candidate: Candidate | None = None
        self._acted_version = -1
        self._episodes = progress.episodes.count

    def record(self, update: Update) -> None:
        self._acted_version = update.batch.version

    def run(self, due: bool) -> None:
        episodes, window, judge = self._progress.episodes, self._progress.config.episode_window, self._judge
        if episodes.count == self._episodes or len(episodes.returns) < min(window, _LEAST_EPISODES):
            return
        self._episodes = episodes.count
        entry, candidate = self._progress.entry(self._conditions), self._candidate
        assert entry
        judge.note(entry)
        # On a plateau the policy of each checkpoint takes over, which spares a copy after every few episodes.
        is_record = judge.is_record(entry) and not (judge.best and judge.best.score == entry.score)
        if candidate and episodes.count >= candidate.episodes + window / 2 and self._acted_version >= candidate.version:
            self._candidate = None
            if is_record:
                judge.offer(entry._replace(step=candidate.state["run"]["env_steps"]), lambda: candidate.state)
        if is_record and not self._candidate:
            self._candidate = Candidate(self._copy_state(), self._progress.version, episodes.count)
