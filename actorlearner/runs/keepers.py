"""Holds the hooks that keep a run's checkpoints, its best policy, its league and its process list up to date."""

import os
import threading
import time
from typing import NamedTuple

from actorlearner.algorithms.group import Group
from actorlearner.data.rollout import MatchResult
from actorlearner.learner.hooks import Hook
from actorlearner.learner.trainer import Update
from actorlearner.policy.weights import whole_weights
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.judge import Entry, training_entry
from actorlearner.runs.league import League
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.saver import Saver
from actorlearner.runs.writer import RunWriter
from actorlearner.transport.messages import FrozenPolicy

_LEAST_EPISODES = 20  # the first to end are the shortest, and their mean says little
_ENTRIES = 50  # past selves in a run, by default
_LEAST_TESTS = 20  # before the league's score means anything
_GATHER_SECONDS = 0.5
_SHORTLISTED = (0.6, 0.72, 0.82, 0.91)  # parts of the run


class Checkpointing(Hook):
    """Saves by the clock and at each --checkpoint-epoch. Only rank 0 has a `saver`."""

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


class Candidate(NamedTuple):
    state: Checkpoint
    version: int
    episodes: int


class PeakKeeper(Hook):
    """Copies the run's state whenever the mean return sets a record, for the saver to write before its next checkpoint.

    The mean trails the policy, which may have fallen already. So a copy is judged only once half a window of further
    episodes has ended, and actors have played with its weights.
    """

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


class Shortlist(Hook):
    """Copies the run's state a few times towards its end. Costs swing around their limits, so one may be the best."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._marks = [mark for mark in _SHORTLISTED if mark > writer.run.progress.fraction]

    def run(self, due: bool) -> None:
        if self._marks and (fraction := self._writer.run.progress.fraction) >= self._marks[0]:
            self._marks = [mark for mark in self._marks if mark > fraction]
            self._writer.shortlist.append(self._writer.saver.light_copy())


class LeagueKeeper(Hook):
    """Runs on every rank. They have the same weights and share their results, so their leagues are the same."""

    def __init__(self, league: League, run: LiveRun, writer: RunWriter | None) -> None:
        """Only rank 0 has a `writer`."""
        self._league = league
        self._progress = run.progress
        self._trainers = run.trainers
        self._writer = writer
        self._self_play = run.config.game.self_play
        self._every = run.config.game.league_every
        self._results: list[MatchResult] = []
        self._version = run.progress.version
        self._span = self._present_span()
        if self._self_play and not league.past:
            self._add_past_self()

    def record(self, update: Update) -> None:
        self._results += update.batch.results

    def run(self, due: bool) -> None:
        if self._progress.version == self._version:
            return
        self._version = self._progress.version
        self._share_results()
        if (span := self._present_span()) > self._span:
            self._span = span
            if self._self_play:
                self._add_past_self()
            if sum(map(len, self._league.tests.values())) >= _LEAST_TESTS:
                self._offer()

    def finish(self) -> None:
        self._share_results()
        if self._progress.env_steps:
            self._offer()

    def _present_span(self) -> int:
        """Counts the spans of the run so far. Each new one begins with a past self."""
        return self._progress.env_steps // self._every if self._every else int(self._progress.fraction * _ENTRIES)

    def _share_results(self) -> None:
        self._league.record(
            [result for rank in self._trainers.group.gather(self._results) for result in rank], self._progress.env_steps
        )
        self._results = []

    def _add_past_self(self) -> None:
        with self._trainers.group.without_timeout():
            copies = {name: trainer.policy_copy() for name, trainer in self._trainers.items()}
        policies = {name: FrozenPolicy(weights=whole_weights(copy).snapshot()()) for name, copy in copies.items()}
        self._league.add(f"self at {self._progress.env_steps}", policies, self._progress.version)

    def _offer(self) -> None:
        if self._writer and self._writer.judge.source == "league":
            entry = Entry(self._progress.env_steps, self._league.score(), self._writer.run.conditions)
            self._writer.judge.offer(entry, self._writer.saver.light_copy)


class ProcessList(Hook):
    """Lists the ranks and every rank's local actors. All ranks make one together, and only rank 0 has a `writer`."""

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
