"""Makes a run's reports."""

from actorlearner.learner.hooks import Hook
from actorlearner.learner.sources import Source
from actorlearner.learner.trainer import Update
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.period import Period, merged
from actorlearner.runs.records import Row
from actorlearner.runs.writer import RunWriter

# By default the time between reports is a fraction of the time so far, so that a short run has a curve too.
_FRACTION = 1 / 8
_SHORTEST_SECONDS = 0.05
_LONGEST_SECONDS = 2.0


class Reporter(Hook):
    """Gathers the ranks' figures into a row of metrics.jsonl. Only rank 0 has a `writer`."""

    key = "report"

    def __init__(self, run: LiveRun, source: Source, writer: RunWriter | None) -> None:
        self.env_steps = run.progress.env_steps  # at the last report
        self.row: Row = {}  # the last that was written
        self.pending: Row = {}  # figures for the next row
        self.holds_rows = False  # until `release_row`, so that callbacks can add to them
        self.progress = run.progress
        self.group = run.trainers.group
        self._trainers = run.trainers
        self._source = source
        self._writer = writer
        self._league = run.league
        self._period = Period()
        self._last: float | None = None

    def is_due(self) -> bool:
        config = self.progress.config
        seconds = self._seconds()
        if config.report_steps:
            return False
        if seconds >= (config.report_seconds or _LONGEST_SECONDS):
            return True
        shortest = max(_SHORTEST_SECONDS, _FRACTION * self.progress.clock.seconds)
        early = config.report_seconds is None and seconds >= shortest
        return bool(self.pending or early) and self._has_stepped()

    def record(self, update: Update) -> None:
        self._period.add(update, self.progress.version)

    def run(self, due: bool) -> None:
        if due or self.progress.has_passed(self.progress.config.report_steps, self.env_steps):
            self.report()

    def finish(self) -> None:
        if self.progress.stop_reason != "callback":  # which has just had one
            self.report()

    def catch_up(self) -> None:
        """Brings the ranks' counts up to date and finds out a divergence, as a checkpoint needs. All ranks call it."""
        if not self._has_stepped():
            return
        if not self.progress.config.report_steps:
            return self.report()
        for optimiser in self._trainers.optimisers:  # a report here would make the callbacks depend on the clock
            optimiser.check()
        self.progress.rollouts.by_rank = dict(enumerate(self.group.gather(self._counts())))

    def release_row(self) -> None:
        if self._writer:
            self._writer.write_row()

    def report(self) -> None:
        """Makes a report. All ranks call this together."""
        progress = self.progress
        seconds = self._seconds()
        mine = self._period.take(seconds, self._source.spent()) | self._trainers.figures() | self._source.metrics()
        ranks = self.group.gather((mine, self._counts()))
        progress.rollouts.by_rank = dict(enumerate(counts for _, counts in ranks))
        figures = {
            "env_steps": progress.env_steps,
            "seconds": progress.clock.seconds,
            "steps_per_second": (progress.env_steps - self.env_steps) / max(seconds, 1e-9),
            "updates": self._trainers.updates(progress.version),
            **progress.episodes.take(),
            **(self._league.figures() if self._league else {}),
            **merged([metrics for metrics, _ in ranks]),
            **self.pending,
            "actor_restarts": progress.rollouts.total()["restarts"],
        }
        if self._has_stepped():  # or else there is no row to hold them
            self.pending = {}
        self._last = progress.clock.started and progress.clock.now
        self.env_steps = progress.env_steps
        if self._writer:
            self.row = self._writer.report(figures, seconds) or self.row
        if not self.holds_rows:
            self.release_row()

    def _counts(self) -> dict[str, int]:
        return self._source.counts(self.progress.version - self.progress.rollouts.first_version)

    def _has_stepped(self) -> bool:
        return self.progress.env_steps > self.env_steps

    def _seconds(self) -> float:
        clock = self.progress.clock
        return clock.now - (self._last or clock.started or clock.now)
