"""Scores a run's policy in a child process: now and then while it learns, and at its end."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from actorlearner import processes
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed
from actorlearner.evaluation import scoring
from actorlearner.evaluation.playoff import Evidence, Finding, layout_for
from actorlearner.evaluation.score import Score
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.children import start_child
from actorlearner.launch.local.evaluation_jobs import Job, Jobs, Weights, answer, weights_of
from actorlearner.launch.plan import Plan
from actorlearner.policy.policy import Policy
from actorlearner.runs.episodes import Episodes
from actorlearner.runs.estimate import Estimate
from actorlearner.runs.evaluations import Evaluated
from actorlearner.runs.judge import Entry
from actorlearner.runs.saver import copied
from actorlearner.runs.writer import RunWriter
from actorlearner.transport.members import START_SECONDS

log = logging.getLogger(__name__)
_LAST_WAIT = 10.0  # for an evaluation that is under way when training ends


class Evaluator:
    """Runs one job at a time. A thread starts and watches its child, so the learner only copies its weights."""

    def __init__(
        self,
        plan: Plan,
        policies: Mapping[str, Policy],
        writer: RunWriter,
        signal: Callable[[], int],
        episodes: Episodes,
    ) -> None:
        self._config = config = scoring.on_common_episodes(plan.config.for_evaluation())
        blueprints = {name: policy.blueprint for name, policy in policies.items()}
        self._jobs = Jobs(replace(plan, config=config, checkpoint=None), blueprints)
        self._policies = policies
        self._writer = writer
        self._signal = signal
        self._episodes = episodes
        self._step = 0
        self._thread = threading.Thread()
        self._cancelled = threading.Event()
        self._warned: set[str] = set()
        self._answers: list[Any] = []  # of the last job
        if config.evaluation.wanted:
            processes.preload(PRELOAD)

    @property
    def has_news(self) -> bool:
        return bool(self._answers)

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    def start(self, step: int) -> None:
        """Starts to evaluate the present policy, and with it the best one if that has no score of this kind."""
        config = self._config if len(self._episodes.returns) else scoring.capped(self._config)
        self._conditions = scoring.conditions_of(config, scoring.PERIODIC)
        contenders = [self._present_weights()]
        if self._writer.judge.must_score_again(self._conditions) and (best := self._best_weights()):
            contenders.append(best)
        self._step = step
        self._start("evaluation", partial(self._jobs.score, config, contenders, scoring.PERIODIC, False))

    def take(self) -> Evaluated | None:
        """Returns the evaluation that has ended since the last call, if any."""
        if not (scores := self._take_scores("eval")):
            return None
        score, best, best_again = scores[0], self._writer.judge.best, None
        log.info(f"evaluation at step {self._step:,}: {score}")
        if best and scores[1:] and scores[1].returns:
            log.info(f"the best policy so far, of step {best.step:,}, on the same episodes: {scores[1]}")
            best_again = self._entry(best.step, scores[1])
        length = sum(score.lengths) / len(score.lengths)
        figures = _figures("eval", score, length=length, capped=score.capped, env_steps=self._step)
        return Evaluated(figures, self._entry(self._step, score), best_again)

    def wait(self, seconds: float | None = None) -> None:
        began, told = time.monotonic(), False
        while self._thread.is_alive() and not self._signal() and time.monotonic() < began + (seconds or _LAST_WAIT):
            self._thread.join(0.1)
            if not told and (told := self._thread.name != "final test" and time.monotonic() > began + 2):
                log.info(f"waiting for the {self._thread.name} of step {self._step:,}")
        self.close()

    def play_off(self, step: int, known: Evidence, make_guard: Callable[[], InlineGuard]) -> Finding | None:
        """Returns what a play-off finds, or None if there are too few steps for one or it fails."""
        config, actor = self._config, self._config.actor
        is_tensor = config.env.env_backend == "tensor"
        envs = actor.envs_per_actor if is_tensor else min(actor.envs_per_actor, config.evaluation.eval_envs)
        if not (layout := layout_for(known, envs)):
            return None
        config = scoring.asking(config, eval_envs=envs)
        job = partial(self._jobs.play_off, config, self._present_weights(), self._best_weights(), known, layout)
        # Where no process server has torch yet, a child would take longer to start than to play. A simulator on a
        # GPU gets one even so, since few of them can be made twice in a process.
        has_server = self._jobs.plan.mode == "train" and actor.actors and actor.inference == "actor"
        if not (has_server or config.evaluation.wanted or is_tensor):
            return self._run_here("play-off", job, make_guard)
        self._step = step
        self._start("play-off", job)
        self.wait(float("inf"))
        answers, self._answers = self._answers, []
        return answers[0] if answers else None

    def test(self, step: int, earlier: Path | None, samples: bool) -> dict[str, Any] | None:
        """Scores the last policy, or an `earlier` checkpoint."""
        settings = self._config.evaluation
        if not (episodes := settings.tested_episodes):
            return None
        log.info(f"testing {earlier.name if earlier else 'the final policy'} on {episodes} episodes")
        config = scoring.asking(
            self._config, eval_episodes=episodes, eval_stochastic=settings.eval_stochastic or samples
        )
        contenders, may_be_endless = [earlier or self._present_weights()], not len(self._episodes.returns)
        self._step = step
        self._start("final test", partial(self._jobs.score, config, contenders, scoring.TEST, may_be_endless))
        self.wait(float("inf"))
        if not (scores := self._take_scores("test")):
            return None
        self._writer.chart(_figures("test", scores[0]), step)
        log.info(f"test: {scores[0]}")
        return scores[0].describe()

    def close(self) -> None:
        """Cancels the job that is under way, if any."""
        self._cancelled.set()
        if self._thread.is_alive():
            self._thread.join()

    def _present_weights(self) -> Weights:
        return {name: copied(policy.state_dict()) for name, policy in self._policies.items()}

    def _best_weights(self) -> Weights | None:
        state = self._writer.judge.best_state
        return weights_of(state) if state else self._writer.saver.best

    def _entry(self, step: int, score: Score) -> Entry:
        deviation = None if len(score.returns) > 1 else self._episodes.deviation or 0.0
        return Entry(step, Estimate.of(score.returns, deviation), self._conditions, max(score.lengths))

    def _take_scores(self, kind: str) -> list[Score]:
        if not self._answers:
            return []
        (scores, *films), self._answers = self._answers, []
        for film in films:
            self._writer.film(f"{kind}/video", film, self._step)
        if scores[0].capped:
            self._warn(f"episodes are capped at {max(scores[0].lengths):,} (--eval-max-episode-steps)")
        return scores if scores[0].returns else []

    def _start(self, name: str, job: Job) -> None:
        self.close()
        self._answers = []
        work = partial(answer, job, self._config.actor.actor_threads)
        self._thread = threading.Thread(target=self._supervise, args=(name, work), name=name)
        self._cancelled.clear()
        self._thread.start()

    def _supervise(self, name: str, work: Callable[[Connection], None]) -> None:
        try:
            child = start_child(work, name)
        except Exception as error:  # whatever a user's object raises when it is pickled
            return self._warn(f"the {name} could not start: {error}")
        answers: list[Any] = []
        timeout = self._config.actor.actor_timeout
        heard = time.monotonic()
        with suppress(EOFError, OSError):
            while not self._cancelled.is_set() and time.monotonic() - heard < timeout:
                if child.connection.poll(0.1):
                    answers += child.connection.recv()
                    heard = time.monotonic()
                elif child.wait() and not child.connection.poll():
                    break
            child.terminate()
        stuck = time.monotonic() - heard >= timeout
        processes.end([child], 2)
        self._answers = answers
        if stuck:
            self._warn(f"the {name} was ended after {timeout:g} s without a step")
        elif (ending := child.wait()) and (ending.error or not (answers or self._cancelled.is_set() or self._signal())):
            what = f"the {name}'s video" if answers else f"the {name}"
            self._warn(f"{what} failed: {ending.error or ending.describe('its process')}")

    def _run_here(self, name: str, job: Job, make_guard: Callable[[], InlineGuard]) -> Any:
        def beat() -> None:
            guard.beat()
            if self._signal():
                raise RunFailed("it was interrupted")

        actor = self._config.actor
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


def _figures(kind: str, score: Score, **more: float) -> dict[str, float]:
    figures = {"return": score.mean_return or 0.0, **score.success(), **score.rates(), **more}
    figures |= {f"return/{name}": mean for name, mean in score.policy_returns.items()}
    return {f"{kind}/{name}": value for name, value in figures.items()}
