"""Feeds a league with results and past selves, and puts its scores before the judge."""

from actorlearner.data.rollout import MatchResult
from actorlearner.learner.hooks import Hook
from actorlearner.learner.trainer import Update
from actorlearner.policy.weights import whole_weights
from actorlearner.runs.judge import Entry
from actorlearner.runs.league import League
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.writer import RunWriter
from actorlearner.transport.messages import FrozenPolicy

_ENTRIES = 50  # past selves in a run, by default
_LEAST_TESTS = 20  # before the league's score means anything


class LeagueKeeper(Hook):
    """Runs on every rank. They have the same weights and share their results, so their leagues are the same."""

    key = "league"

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
