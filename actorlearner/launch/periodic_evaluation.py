"""Starts evaluations during training, reports their results and puts them before the judge."""

import logging
import math
from functools import partial

from actorlearner.launch.local.evaluation_jobs import weights_of
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.hooks import Hook
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.evaluation import scoring
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.judge import Entry
from actorlearner.runs.reporting import Reporter

log = logging.getLogger(__name__)


class PeriodicEvaluation(Hook):
    """Runs on rank 0 alone."""

    key = "evaluation"

    def __init__(self, evaluator: Evaluator, reporter: Reporter) -> None:
        self._evaluator = evaluator
        self._writer = evaluator.writer
        self._reporter = reporter
        self._progress = reporter.progress
        self._scored_state: Checkpoint | None = None
        self._due_at = self._progress.env_steps  # the step at which one was last due
        self._judged_step = 0

    def run(self, due: bool) -> None:
        evaluator = self._evaluator
        if evaluator.answer:
            self._take_result()
        elif "eval/return" not in self._reporter.pending and self._progress.has_passed(
            evaluator.config.evaluation.eval_every, self._due_at
        ):
            self._due_at = self._progress.env_steps
            if not (evaluator.busy or evaluator.answer):
                self._start()

    def finish(self) -> None:
        """Waits a little for an evaluation that is under way, and then scores the final policy."""
        reason = self._progress.stop_reason
        with self._reporter.group.without_timeout():
            self._evaluator.close() if reason == "callback" else self._evaluator.wait()
            self._take_result()
            if reason != "signal" and self._judged_step < self._progress.env_steps:
                self._start()
                self._evaluator.wait(math.inf)
                self._take_result()

    def _start(self) -> None:
        """Starts to evaluate the present policy, and with it the best one if that has no score of this kind."""
        evaluator = self._evaluator
        config = evaluator.config if len(self._progress.episodes.returns) else scoring.capped(evaluator.config)
        self._scored_state = self._writer.saver.light_copy()
        contenders = [weights_of(self._scored_state)]
        conditions = scoring.conditions_of(config, scoring.PERIODIC)
        if self._writer.judge.must_score_again(conditions) and (best := evaluator.best_weights()):
            contenders.append(best)
        evaluator.start("evaluation", partial(evaluator.jobs.score, config, contenders, scoring.PERIODIC, False))

    def _take_result(self) -> None:
        if not (scores := self._evaluator.take_scores("eval")) or not (state := self._scored_state):
            return
        judge = self._writer.judge
        score = scores[0]
        step = self._judged_step = state["run"]["env_steps"]
        log.info(f"evaluation at step {step:,}: {score}")
        if judge.best and scores[1:] and scores[1].returns:
            log.info(f"the best policy so far, of step {judge.best.step:,}, on the same episodes: {scores[1]}")
            judge.score_again(self._entry(judge.best.step, scores[1]))
        judge.offer(self._entry(step, score), lambda: state)
        length = sum(score.lengths) / len(score.lengths)
        figures = score.figures("eval", length=length, capped=score.capped, env_steps=step)
        if "eval/return" in (earlier := self._reporter.pending):  # the last row holds only the last evaluation
            self._writer.metrics.chart(earlier, int(earlier["eval/env_steps"]))
        self._reporter.pending = figures

    def _entry(self, step: int, score: Score) -> Entry:
        assert score.conditions
        deviation = None if len(score.returns) > 1 else self._progress.episodes.deviation or 0.0
        return Entry(step, Estimate.of(score.returns, deviation), score.conditions, max(score.lengths))
