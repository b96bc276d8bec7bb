"""Puts the policy at the peak of the training return before the judge."""

from typing import NamedTuple

from actorlearner.learner.hooks import Hook
from actorlearner.learner.trainer import Update
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.judge import training_entry
from actorlearner.runs.writer import RunWriter

_LEAST_EPISODES = 20  # the first to end are the shortest, and their mean says little


class Candidate(NamedTuple):
    state: Checkpoint
    version: int
    episodes: int


class PeakKeeper(Hook):
    """Copies the run's state whenever the mean return sets a record, for the saver to write before its next checkpoint.

    The mean trails the policy, which may have fallen already. So a copy is judged only once half a window of further
    episodes has ended, and actors have played with its weights.
    """

    key = "peak"

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._progress = writer.run.progress
        self._candidate: Candidate | None = None
        self._acted_version = -1
        self._episodes = self._progress.episodes.count

    def record(self, update: Update) -> None:
        self._acted_version = update.batch.version

    def run(self, due: bool) -> None:
        episodes = self._progress.episodes
        window = self._progress.config.episode_window
        if episodes.count == self._episodes or len(episodes.returns) < min(window, _LEAST_EPISODES):
            return
        self._episodes = episodes.count
        judge = self._writer.judge
        candidate = self._candidate
        entry = training_entry(self._writer.run)
        assert entry
        judge.note(entry)
        # On a plateau the policy of each checkpoint takes over, which spares a copy after every few episodes.
        is_record = judge.is_record(entry) and not (judge.best and judge.best.score == entry.score)
        if candidate and episodes.count >= candidate.episodes + window / 2 and self._acted_version >= candidate.version:
            self._candidate = None
            if is_record:
                judge.offer(entry._replace(step=candidate.state["run"]["env_steps"]), lambda: candidate.state)
        if is_record and not self._candidate:
            self._candidate = Candidate(self._writer.saver.light_copy(), self._progress.version, episodes.count)
