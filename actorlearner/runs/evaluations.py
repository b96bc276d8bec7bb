"""Starts evaluations, reports their results and keeps the policy that did best in them."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from actorlearner.runs.hooks import Hook
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.saver import copied
from actorlearner.runs.writer import RunWriter


class Scorer(Protocol):
    """Scores the present policy in the background."""

    @property
    def has_news(self) -> bool: ...
    def start_if_due(self, step: int) -> bool: ...
    def figures(self) -> dict[str, float]: ...
    def wait(self, seconds: float | None = None) -> None: ...


class Evaluation(Hook):
    """Runs on rank 0 alone. `state` returns the run's state without its replay buffer."""

    key = "evaluation"

    def __init__(
        self, scorer: Scorer, reporter: Reporter, state: Callable[[], dict[str, Any]], writer: RunWriter
    ) -> None:
        self._scorer = scorer
        self._reporter = reporter
        self._state = state
        self._writer = writer
        self._scored_state: dict[str, Any] = {}

    def run(self, due: bool) -> None:
        if self._scorer.has_news:
            self._take_result()
        elif "eval/return" not in self._reporter.pending and self._scorer.start_if_due(self._env_steps):
            self._scored_state = copied(self._state())

    def finish(self) -> None:
        """Waits a little for an evaluation that is under way, and then scores the final policy if that is due."""
        reason = self._reporter.progress.stop_reason
        with self._reporter.group.without_timeout():
            if reason != "callback":
                self._scorer.wait()
            self._take_result()
            if reason not in ("callback", "signal") and self._scorer.start_if_due(self._env_steps):
                self._scored_state = copied(self._state())
                self._scorer.wait(math.inf)
                self._take_result()

    @property
    def _env_steps(self) -> int:
        return self._reporter.progress.env_steps

    def _take_result(self) -> None:
        if figures := self._scorer.figures():
            if "eval/return" in (earlier := self._reporter.pending):  # the last row holds only the last evaluation
                scores = {name: earlier[name] for name in figures.keys() & earlier.keys() - {"eval/env_steps"}}
                self._writer.chart(scores, int(earlier["eval/env_steps"]))
            self._reporter.pending |= figures
            self._writer.keep_if_best_evaluated(self._scored_state, figures["eval/return"])
