"""Scores a run's policy in a child process: now and then while it learns, and at its end."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from actorlearner import processes
from actorlearner.envs.make import Registration
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.evaluation_jobs import Answer, Job, Jobs, Weights, start_job, weights_of
from actorlearner.launch.plan import Plan
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.hooks import Hook
from actorlearner.processes.liveness import Silence
from actorlearner.runs import limits
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.evaluation import scoring
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.judge import Entry
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.writer import RunWriter
from actorlearner.transport.members import START_SECONDS

log = logging.getLogger(__name__)
_LAST_WAIT = 10.0  # for an evaluation that is under way when training ends


class Evaluator:
    """Runs one job at a time. A thread starts and watches its child, so the learner only copies its weights."""

    def __init__(self, plan: Plan, writer: RunWriter) -> None:
        self.config = scoring.on_common_episodes(plan.config.for_evaluation())
        actor = self.config.actor
        blueprints = {name: policy.blueprint for name, policy in writer.run.trainers.policies.items()}
        self.jobs = Jobs(Registration(self.config.env.env), actor.actor_device, blueprints)
        self.has_server = plan.mode == "train" and actor.actors and actor.inference == "actor"  # one with torch
        self.writer = writer
        self.answer: Answer | None = None  # of the last job, once that has ended
        self._signal = writer.run.progress.received_signal
        self._step = 0
        self._thread = threading.Thread()
        self._cancelled = threading.Event()
        self._warned: set[str] = set()
        if self.config.evaluation.wanted:
            processes.preload(PRELOAD)

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def best_weights(self) -> Weights | None:
        state = self.writer.judge.best_state
        return weights_of(state) if state else self.writer.saver.best

    def start(self, name: str, job: Job) -> None:
        self.close()
        self.answer = None
        self._step = self.writer.run.progress.env_steps
        self._thread = threading.Thread(target=self._supervise, args=(name, job), name=name)
        self._cancelled.clear()
        self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        began = time.monotonic()
        told = False
        while self._thread.is_alive() and not self._signal() and time.monotonic() < began + (seconds or _LAST_WAIT):
            self._thread.join(0.1)
            if not told and (told := self._thread.name != "final test" and time.monotonic() > began + 2):
                log.info(f"waiting for the {self._thread.name} of step {self._step:,}")
        self.close()

    def take_scores(self, kind: str) -> list[Score]:
        """Returns the scores of a job that has ended since the last call, if any. Its video goes to TensorBoard."""
        if not (answer := self.answer):
            return []
        self.answer = None
        if answer.video:
            self.writer.metrics.film(f"{kind}/video", answer.video, self._step)
        if answer.scores[0].capped:
            self._warn(f"episodes are capped at {max(answer.scores[0].lengths):,} (--eval-max-episode-steps)")
        return answer.scores if answer.scores[0].returns else []

    def close(self) -> None:
        """Cancels the job that is under way, if any."""
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self, name: str, job: Job) -> None:
        try:
            child = start_job(job, name, self.config.actor.actor_threads)
        except Exception as error:  # whatever a user's object raises when it is pickled
            return self._warn(f"the {name} could not start: {error}")
        answer: Answer | None = None
        timeout = self.config.actor.actor_timeout
        silence = Silence()
        stuck = False
        with suppress(EOFError, OSError):
            while not self._cancelled.is_set() and not (stuck := silence.seconds() >= timeout):
                if child.connection.poll(0.1):
                    answer = child.connection.recv() or answer
                    silence.beat()
                elif child.wait() and not child.connection.poll():
                    break
            child.terminate()
        processes.end([child], 2)
        self.answer = answer
        if stuck:
            self._warn(f"the {name} was ended after {timeout:g} s without a step")
        elif (ending := child.wait()) and (ending.error or not (answer or self._cancelled.is_set() or self._signal())):
            what = f"the {name}'s video" if answer else f"the {name}"
            self._warn(f"{what} failed: {ending.error or ending.describe('its process')}")

    def run_here(self, name: str, job: Job, make_guard: Callable[[], InlineGuard]) -> Answer | None:
        """Runs a job in this process, and returns its first answer."""

        def beat() -> None:
            guard.beat()
            if self._signal():
                raise RunFailed("it was interrupted")

        actor = self.config.actor
        try:
            with closing(make_guard()) as guard, guard.watching(max(actor.actor_timeout, START_SECONDS)):
                return next(job(beat))
        except Exception as error:  # the run is saved, and an env's fault here is no reason to fail it
            if not self._signal():
                self._warn(f"the {name} failed: {type(error).__name__}: {error}")
            return None

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)


class PeriodicEvaluation(Hook):
    """Starts evaluations during training, reports their results and puts them before the judge. Only rank 0 has it."""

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
        config = scoring.asking(config, eval_stochastic=True) if config.guidance.limit else config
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
        bounds = self._evaluator.config.guidance.limit
        excess = limits.excess(bounds, score.mean_info(bounds))
        return Entry(step, Estimate.of(score.returns, deviation), score.conditions, max(score.lengths), excess)
