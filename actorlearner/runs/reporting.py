"""The hooks that make a run's reports, put evaluations in them, and pass them to the user's callbacks."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from actorlearner.group import Group
from actorlearner.runs.hooks import Hook
from actorlearner.runs.period import Period, merged
from actorlearner.runs.progress import Progress
from actorlearner.runs.writer import RunWriter
from actorlearner.trainer import Trainer, Update


class Traffic(Protocol):
    """Is what a report needs of a rank's source of rollouts."""

    def counts(self, batches: int) -> dict[str, int]: ...
    def metrics(self) -> dict[str, Any]: ...
    def spent(self) -> dict[str, float]: ...


class Reporter(Hook):
    """Gathers the ranks' figures into a row of metrics.jsonl. Only rank 0 has a `writer`."""

    def __init__(self, progress: Progress, trainer: Trainer, source: Traffic, writer: RunWriter | None) -> None:
        self.env_steps = progress.env_steps  # at the last report
        self.row: dict[str, float] = {}  # the last that was written
        self.pending: dict[str, float] = {}  # figures for the next row
        self._progress = progress
        self._trainer = trainer
        self._source = source
        self._writer = writer
        self._period = Period()
        self._last: float | None = None

    def is_due(self) -> bool:
        return bool(self.pending and self._has_stepped()) or self._seconds() >= self._progress.config.report_seconds

    def record(self, update: Update) -> None:
        self._period.add(update, self._progress.version)

    def run(self, due: bool) -> None:
        if due:
            self.report()

    def finish(self) -> None:
        if self._progress.stop_reason != "callback":  # which has just had one
            self.report()

    def report(self) -> None:
        """Makes a report. All ranks call this together."""
        progress, trainer, source, seconds = self._progress, self._trainer, self._source, self._seconds()
        mine = self._period.take(seconds, source.spent()) | trainer.figures() | source.metrics()
        ranks = trainer.group.gather([mine, source.counts(progress.version - progress.rollouts.first_version)])
        progress.rollouts.by_rank = dict(enumerate(counts for _, counts in ranks))
        figures = {
            "env_steps": progress.env_steps,
            "seconds": progress.clock.seconds,
            "steps_per_second": (progress.env_steps - self.env_steps) / max(seconds, 1e-9),
            "updates": trainer.feed.updates(progress.version, trainer.gradient_steps),
            **progress.episodes.take(),
            **merged([metrics for metrics, _ in ranks]),
            **self.pending,
            "actor_restarts": progress.rollouts.total()["restarts"],
        }
        if self._has_stepped():  # or else there is no row to hold them
            self.pending = {}
        self._last = progress.clock.started and progress.clock.now
        self.env_steps = progress.env_steps
        if self._writer:
            self.row = self._writer.report(figures, seconds, trainer.policy) or self.row

    def _has_stepped(self) -> bool:
        return self._progress.env_steps > self.env_steps

    def _seconds(self) -> float:
        clock = self._progress.clock
        return clock.now - (self._last or clock.started or clock.now)


class Scorer(Protocol):
    """Scores the present policy in the background."""

    @property
    def has_news(self) -> bool: ...
    def start_if_due(self, step: int) -> None: ...
    def figures(self) -> dict[str, float]: ...
    def wait(self) -> None: ...


class Evaluation(Hook):
    """Starts evaluations on rank 0, and has each result reported at once."""

    def __init__(self, scorer: Scorer, reporter: Reporter, progress: Progress, group: Group) -> None:
        self._scorer = scorer
        self._reporter = reporter
        self._progress = progress
        self._group = group

    def run(self, due: bool) -> None:
        if self._scorer.has_news:
            self._reporter.pending |= self._scorer.figures()
        elif "eval/return" not in self._reporter.pending:
            self._scorer.start_if_due(self._progress.env_steps)

    def finish(self) -> None:
        if self._progress.stop_reason != "callback":
            with self._group.without_timeout():
                self._scorer.wait()
            self._reporter.pending |= self._scorer.figures()


class Callbacks(Hook):
    """Gives each new row to the user's callbacks on rank 0, and stops every rank if one returns False."""

    def __init__(
        self, callbacks: Sequence[Callable[..., object]], reporter: Reporter, progress: Progress, group: Group
    ) -> None:
        self._callbacks = callbacks
        self._reporter = reporter
        self._progress = progress
        self._group = group
        self._seen = reporter.env_steps

    def run(self, due: bool) -> None:
        if self._reporter.env_steps > self._seen and self._group.gather(self._call())[0]:
            self._progress.stop("callback")

    def finish(self) -> None:
        if self._reporter.env_steps > self._seen:
            self._call()

    def _call(self) -> bool:
        """Calls them, and says whether one wants the run to stop."""
        self._seen = self._reporter.env_steps
        with self._group.without_timeout():
            answers = [callback(dict(self._reporter.row)) for callback in self._callbacks if self._reporter.row]
        return any(answer is False for answer in answers)
