"""Settles, once a run is saved, which policy it stands behind and how that plays, and tells the user."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial

from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local.evaluation_jobs import weights_of
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.runs.console import number
from actorlearner.runs.evaluation import playoff, scoring
from actorlearner.runs.evaluation.playoff import Evidence, Finding
from actorlearner.runs.records import ScoreSummary, Summary
from actorlearner.runs.summary import summarise, tell_if_not_learned

log = logging.getLogger(__name__)
_SCORES = {"training": "mean return", "league": "score in the league", "evaluation": "return in evaluations"}


class Verdict:
    """Belongs to rank 0."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._writer = evaluator.writer
        self._run = self._writer.run
        self._judge = self._writer.judge
        # Until a play-off tells, a resumed run goes by what the last one found.
        self._last_samples = self._best_samples = any(each.samples for each in self._run.trainers.policies.values())
        self._play_off_steps = 0

    def reach(self, make_guard: Callable[[], InlineGuard]) -> Summary:
        """Holds the play-off and the final test, unless a signal has stopped the run. Returns the last summary."""
        progress = self._run.progress
        finished = progress.stop_reason != "signal"
        if finished and (found := self._play_off(make_guard)):
            self._adopt(found)
        self._warn_of_a_fall()
        summary = self._write_summary()
        if not finished:
            return summary
        tell_if_not_learned(self._run, summary, self._writer.figures)
        test = None if progress.received_signal() else self._test()
        progress.signal = progress.received_signal()
        return self._write_summary(test)

    @property
    def _samples(self) -> bool:
        """Says whether the policy that the run stands behind plays by sampling."""
        return self._best_samples if self._judge.earlier else self._last_samples

    def _play_off(self, make_guard: Callable[[], InlineGuard]) -> Finding | None:
        """Returns what a play-off finds, or None if it is turned off, has too few steps or fails."""
        evaluator = self._evaluator
        settings = evaluator.config.evaluation
        actor = evaluator.config.actor
        is_tensor = evaluator.config.env.env_backend == "tensor"
        envs = actor.envs_per_actor if is_tensor else min(actor.envs_per_actor, settings.eval_envs)
        if settings.test_episodes == 0 or not (layout := playoff.layout_for(known := self._evidence(), envs)):
            return None
        config = scoring.asking(evaluator.config, eval_envs=envs)
        last = weights_of(self._writer.saver.light_copy())
        job = partial(evaluator.jobs.play_off, config, last, evaluator.best_weights(), known, layout)
        # Where no process server has torch yet, a child would take longer to start than to play. A simulator on a
        # GPU gets one even so, since few of them can be made twice in a process.
        if evaluator.has_server or settings.wanted or is_tensor:
            evaluator.start("play-off", job)
            evaluator.wait(math.inf)
            answer = evaluator.answer
        else:
            answer = evaluator.run_here("play-off", job, make_guard)
        return answer.finding if answer else None

    def _adopt(self, found: Finding) -> None:
        """Puts a finding before the judge, and writes it into the checkpoints."""
        judge = self._judge
        step = self._run.progress.env_steps
        before = judge.earlier
        best_samples = (found.best or found.last).samples
        self._play_off_steps = found.steps
        self._run.progress.episodes.trend.untrained = found.untrained
        # Evaluations have compared the likeliest actions already, on more episodes.
        if found.best and (judge.source != "evaluation" or found.last.samples):
            judge.rule(found.best.score, found.last.score)
        try:
            if judge.best and judge.best.step < step and (best_samples or self._best_samples):
                self._writer.saver.amend(judge.best.step, best_samples)
            if found.last.samples != self._last_samples or judge.earlier != before:
                self._writer.saver.amend(step, found.last.samples)
        except (RunFailed, UsageError) as error:
            judge.ruling = None
            return log.warning(f"what the play-off found is lost: {error}")
        self._last_samples = found.last.samples
        self._best_samples = best_samples
        if before and not judge.earlier:
            log.info(f"the policy of step {before.step:,} scored more in its time, but plays no better than the last")
        if self._samples:
            log.info(f"{self._reason_to_sample(found.means)}, so predict, eval and exports sample their actions")

    def _test(self) -> ScoreSummary | None:
        """Scores the policy that the run stands behind, on other episodes than it was chosen by."""
        evaluator = self._evaluator
        settings = evaluator.config.evaluation
        if not (episodes := settings.tested_episodes):
            return None
        earlier = self._writer.saver.best if self._judge.earlier else None
        log.info(f"testing {earlier.name if earlier else 'the final policy'} on {episodes} episodes")
        samples = settings.eval_stochastic or self._samples
        config = scoring.asking(evaluator.config, eval_episodes=episodes, eval_stochastic=samples)
        weights = earlier or weights_of(self._writer.saver.light_copy())
        may_be_endless = not len(self._run.progress.episodes.returns)
        evaluator.start("final test", partial(evaluator.jobs.score, config, [weights], scoring.TEST, may_be_endless))
        evaluator.wait(math.inf)
        if not (scores := evaluator.take_scores("test")):
            return None
        self._writer.metrics.chart(scores[0].figures("test"), self._run.progress.env_steps)
        log.info(f"test: {scores[0]}")
        return scores[0].describe()

    def _write_summary(self, test: ScoreSummary | None = None) -> Summary:
        summary = summarise(self._run, self._writer)
        summary["samples"] = self._samples
        summary["play_off_steps"] = self._play_off_steps
        if test:
            summary["test"] = test
        self._writer.note("summary.json", summary)
        return summary

    def _warn_of_a_fall(self) -> None:
        judge = self._judge
        if not (best := judge.earlier) or not (path := self._writer.saver.best):
            return
        fall = f"the last policy plays clearly worse than that of step {best.step:,}"
        if judge.fall and judge.latest:
            last, peak = (number(entry.score.mean) for entry in (judge.latest, best))
            far = "far " * (judge.fall > abs(best.score.mean) / 10)
            fall = f"the {_SCORES[best.conditions.source]} ended at {last}, {far}below its peak of {peak}"
        log.warning(
            f"{fall}. So load_policy, eval and export give the best policy, {path}, as with --best. "
            "For the last one, give --no-best or best=False."
        )

    def _reason_to_sample(self, means: Mapping[str, float]) -> str:
        if self._run.config.game.self_play:
            return "the policy mixes its moves, and an opponent could exploit one that did not"
        if self._judge.earlier:
            return "the policy plays better by sampling than by its likeliest actions"
        return (
            f"the policy makes {number(means['sampled'])} by sampling, "
            f"and {number(means['likeliest'])} by its likeliest actions"
        )

    def _evidence(self) -> Evidence:
        config = self._run.config
        judge = self._judge
        progress = self._run.progress
        episodes = progress.episodes
        returns = episodes.returns
        trend = episodes.trend
        best = judge.best if judge.best and judge.best.step < progress.env_steps else None
        settings = config.evaluation
        other_task = settings.eval_env or settings.eval_env_kwargs or config.game.has_opponents or progress.env_calls
        alike = bool(len(returns)) and not other_task
        is_new = not (config.run.warm_start or trend.began)
        # Each agent has episodes of its own.
        agents = sum(policy.spaces.seats for policy in self._run.trainers.policies.values())
        return Evidence(
            steps=int(progress.env_steps * playoff.BUDGET),
            longest=max(agents * episodes.longest, best.longest if best and judge.fall else 0),
            typical=agents * episodes.mean_length,
            deviation=episodes.deviation,
            gain=abs(float(trend.end.mean() - trend.start.mean())) if trend.count else 0.0,
            last=max(float(returns.mean()), float(returns[-10:].mean())) if alike else None,
            peak=best.score if best and alike and best.conditions.source == "training" else None,
            fall=judge.fall,
            margin=judge.margin,
            self_play=config.game.self_play,
            doubts_start=bool(alike and is_new and config.actor.held_noise_steps and trend.ends_higher),
        )
