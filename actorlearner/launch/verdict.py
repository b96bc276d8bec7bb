"""Settles, once a run is saved, which policy it stands behind and how that plays, and tells the user."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial

from actorlearner.config.scenarios import Scenarios
from actorlearner.config.schema import starts_trained
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local.evaluation_jobs import Answer, Job, weights_of
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.runs import limits
from actorlearner.runs.console import number
from actorlearner.runs.evaluation import playoff, scoring, within_limits
from actorlearner.runs.evaluation.playoff import Evidence, Finding
from actorlearner.runs.judge import Entry
from actorlearner.runs.records import ScoreSummary, Summary
from actorlearner.runs.summary import summarise, tell_if_not_learned

log = logging.getLogger(__name__)
_EPISODES_FOR_A_CANDIDATE = 30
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
        self._costs: dict[str, float] = {}  # of the policy that the run stands behind

    def reach(self, make_guard: Callable[[], InlineGuard]) -> Summary:
        """Holds the play-off and the final test, unless a signal has stopped the run. Returns the last summary."""
        progress = self._run.progress
        finished = progress.stop_reason != "signal"
        if self._run.config.guidance.limit:
            self._settle_limits(make_guard, plays=finished and self._run.config.evaluation.test_episodes != 0)
        else:
            if finished and not self._run.returns_mislead and (found := self._play_off(make_guard)):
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
        config = scoring.asking(evaluator.config, eval_envs=envs, eval_scenarios=Scenarios())
        last = weights_of(self._writer.saver.light_copy())
        job = partial(evaluator.jobs.play_off, config, last, evaluator.best_weights(), known, layout)
        answer = self._played(job, make_guard)
        return answer.finding if answer else None

    def _played(self, job: Job, make_guard: Callable[[], InlineGuard]) -> Answer | None:
        evaluator = self._evaluator
        # Where no process server has torch yet, a child would take longer to start than to play. A simulator on a
        # GPU gets one even so, since few of them can be made twice in a process.
        if evaluator.has_server or evaluator.config.evaluation.wanted or evaluator.config.env.env_backend == "tensor":
            evaluator.start("play-off", job)
            evaluator.wait(math.inf)
            return evaluator.answer
        return evaluator.run_here("play-off", job, make_guard)

    def _settle_limits(self, make_guard: Callable[[], InlineGuard], plays: bool) -> None:
        """Has the run stand behind the policy that earns most within its limits, and says whether that keeps them."""
        bounds = self._run.config.guidance.limit
        episodes = self._run.progress.episodes
        if plays and (choice := self._play_off_within_limits(make_guard)):
            self._costs = choice.costs
        elif len(episodes.returns) and not self._judge.earlier:
            self._costs = episodes.mean_costs(bounds)
        if not len(episodes.returns):
            log.warning("no episode has ended, so --limit had no cost to go by. Give the env a time limit.")
        if not self._costs:
            return
        step = earlier.step if (earlier := self._judge.earlier) else self._run.progress.env_steps
        told = f"of step {step:,}{', which samples its actions' * self._samples}: {limits.against(bounds, self._costs)}"
        if limits.excess(bounds, self._costs):
            log.warning(f"no policy kept the limits. The run gives the nearest, {told}. Try more --steps.")
        else:
            log.info(f"the run gives the policy {told}")

    def _play_off_within_limits(self, make_guard: Callable[[], InlineGuard]) -> within_limits.Choice | None:
        evaluator, judge, saver = self._evaluator, self._judge, self._writer.saver
        progress = self._run.progress
        episodes = int(progress.env_steps * within_limits.BUDGET / (progress.episodes.mean_length or math.inf))
        shortlist = self._writer.shortlist[::-1][: episodes // _EPISODES_FOR_A_CANDIDATE]
        states = {state["run"]["env_steps"]: state for state in (saver.light_copy(), *shortlist)}
        weights = {step: weights_of(state) for step, state in states.items()}
        if judge.best and (best := evaluator.best_weights()):
            weights.setdefault(judge.best.step, best)
            states |= {judge.best.step: judge.best_state} if judge.best_state else {}
        config = evaluator.config if len(progress.episodes.returns) else scoring.capped(evaluator.config)
        job = partial(
            evaluator.jobs.choose_within_limits, config, weights, episodes or 1, not self._run.returns_mislead
        )
        if not (answer := self._played(job, make_guard)) or not (choice := answer.choice):
            return None
        excess = limits.excess(config.guidance.limit, choice.costs)
        entry = Entry(choice.step, choice.score, self._run.conditions, progress.episodes.longest, excess)
        judge.appoint(entry, states.get(choice.step), choice.step == progress.env_steps)
        saver.save_best_now()
        for step in {choice.step, progress.env_steps}:
            saver.amend(step, choice.samples or step != choice.step)
        self._best_samples = self._last_samples = choice.samples
        self._play_off_steps = choice.steps
        return choice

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
        config = scoring.asking(config, eval_scenarios=settings.test_scenarios)
        weights = earlier or weights_of(self._writer.saver.light_copy())
        may_be_endless = not len(self._run.progress.episodes.returns)
        evaluator.start("final test", partial(evaluator.jobs.score, config, [weights], scoring.TEST, may_be_endless))
        evaluator.wait(math.inf)
        if not (scores := evaluator.take_scores("test")):
            return None
        self._writer.metrics.chart(scores[0].figures("test"), self._run.progress.env_steps)
        bounds = evaluator.config.guidance.limit
        log.info(f"test: {scores[0]}" + f"; {limits.against(bounds, scores[0].mean_info(bounds))}" * bool(bounds))
        return scores[0].describe()

    def _write_summary(self, test: ScoreSummary | None = None) -> Summary:
        summary = summarise(self._run, self._writer)
        summary["samples"] = self._samples
        summary["play_off_steps"] = self._play_off_steps
        if bounds := self._costs and self._run.config.guidance.limit:
            summary["costs"] = self._costs
            summary["keeps_limits"] = not limits.excess(bounds, self._costs)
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
        is_new = not (starts_trained(config.options()) or trend.began)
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
