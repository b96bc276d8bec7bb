"""Starts evaluations, reports their results and puts them before the judge."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from actorlearner.runs.hooks import Hook
from actorlearner.runs.judge import Entry
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.writer import RunWriter


class Evaluated(NamedTuple):
    figures: dict[str, float]
    entry: Entry
    best_again: Entry | None  # the best policy's score under the same conditions, if it had only another


class Scorer(Protocol):
    """Scores the present policy in the background."""

    @property
    def has_news(self) -> bool: ...
    @property
    def busy(self) -> bool: ...
    def start(self, step: int) -> None: ...
    def take(self) -> Evaluated | None: ...
    def wait(self, seconds: float | None = None) -> None: ...
    def close(self) -> None: ...


class Evaluation(Hook):
    """Runs on rank 0 alone. `copy_state` returns a copy of the run's state, without its replay buffer."""

    key = "evaluation"

    def __init__(
        self,
        scorer: Scorer,
        every: int,
        reporter: Reporter,
        copy_state: Callable[[], dict[str, Any]],
        writer: RunWriter,
    ) -> None:
        self._scorer = scorer
        self._every = every
        self._reporter = reporter
        self._copy_state = copy_state
        self._writer = writer
        self._scored_state: dict[str, Any] = {}
        self._span = self._env_steps // every
        self._judged_step = 0

    def run(self, due: bool) -> None:
        if self._scorer.has_news:
            self._take_result()
        elif "eval/return" not in self._reporter.pending and (span := self._env_steps // self._every) > self._span:
            self._span = span
            if not (self._scorer.busy or self._scorer.has_news):
                self._start()

    def finish(self) -> None:
        """Waits a little for an evaluation that is under way, and then scores the final policy."""
        reason = self._reporter.progress.stop_reason
        with self._reporter.group.without_timeout():
            self._scorer.close() if reason == "callback" else self._scorer.wait()
            self._take_result()
            if reason != "signal" and self._judged_step < self._env_steps:
                self._start()
                self._scorer.wait(math.inf)
                self._take_result()

    @property
    def _env_steps(self) -> int:
        return self._reporter.progress.env_steps

    def _start(self) -> None:
        self._scorer.start(self._env_steps)
        self._scored_state = self._copy_state()

    def _take_result(self) -> None:
        if not (result := self._scorer.take()):
            return
        if "eval/return" in (earlier := self._reporter.pending):  # the last row holds only the last evaluation
            scores = {name: earlier[name] for name in result.figures.keys() & earlier.keys() - {"eval/env_steps"}}
            self._writer.chart(scores, int(earlier["eval/env_steps"]))
        self._reporter.pending |= result.figures
        self._judged_step = result.entry.step
        if result.best_again:
            self._writer.judge.score_again(result.best_again)
        self._writer.judge.offer(result.entry, lambda: self._scored_state)
