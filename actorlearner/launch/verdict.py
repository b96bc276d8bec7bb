"""Settles, once a run is saved, which policy it stands behind and how that plays, and tells the user."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from actorlearner.config.schema import Config
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import RunFailed, UsageError
from actorlearner.evaluation import playoff
from actorlearner.evaluation.playoff import Evidence
from actorlearner.launch.local.evaluator import Evaluator
from actorlearner.policy.policy import Policy
from actorlearner.runs.console import number
from actorlearner.runs.progress import Progress
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)
_SCORES = {"training": "mean return", "league": "score in the league", "evaluation": "return in evaluations"}


class Verdict:
    """Belongs to rank 0."""

    def __init__(self, config: Config, progress: Progress, policies: Mapping[str, Policy], writer: RunWriter) -> None:
        self._config = config
        self._progress = progress
        self._policies = policies
        self._judge = writer.judge
        self._saver = writer.saver
        # Until a play-off tells, a resumed run goes by what the last one found.
        self._last_samples = self._best_samples = any(policy.samples for policy in policies.values())
        self._play_off_steps = 0

    @property
    def samples(self) -> bool:
        """Says whether the policy that the run stands behind plays by sampling."""
        return self._best_samples if self._judge.earlier else self._last_samples

    def play_off(self, evaluator: Evaluator, make_guard: Callable[[], InlineGuard]) -> None:
        """Holds a play-off, and writes what it finds into the checkpoints."""
        judge, step = self._judge, self._progress.env_steps
        if self._config.evaluation.test_episodes == 0:
            return
        if not (found := evaluator.play_off(step, self._evidence(), make_guard)):
            return
        self._play_off_steps = found.steps
        self._progress.episodes.trend.untrained = found.untrained
        before, judge.ruling = judge.earlier, found.earlier
        try:
            if judge.best and judge.best.step < step and (found.best_samples or self._best_samples):
                self._saver.amend(judge.best.step, found.best_samples)
            if found.samples != self._last_samples or judge.earlier != before:
                self._saver.amend(step, found.samples)
        except (RunFailed, UsageError) as error:
            judge.ruling = None
            return log.warning(f"what the play-off found is lost: {error}")
        self._last_samples = found.samples
        self._best_samples = found.best_samples
        if before and not judge.earlier:
            log.info(f"the policy of step {before.step:,} scored more in its time, but plays no better than the last")
        if self.samples:
            log.info(f"{self._reason_to_sample(found.means)}, so predict, eval and exports sample their actions")

    def test(self, evaluator: Evaluator) -> dict[str, Any] | None:
        """Scores the policy that the run stands behind, on other episodes than it was chosen by."""
        earlier = self._saver.best if self._judge.earlier else None
        return evaluator.test(self._progress.env_steps, earlier, self.samples)

    def summary(self) -> dict[str, Any]:
        return {"samples": self.samples, "play_off_steps": self._play_off_steps}

    def warn_of_a_fall(self) -> None:
        judge = self._judge
        if not (best := judge.earlier) or not (path := self._saver.best):
            return
        fall = f"the last policy plays clearly worse than that of step {best.step:,}"
        if judge.sees_a_fall and judge.latest:
            last, peak = (number(entry.score.mean) for entry in (judge.latest, best))
            far = "far " * (best.score.mean - judge.latest.score.mean > abs(best.score.mean) / 10)
            fall = f"the {_SCORES[best.conditions.source]} ended at {last}, {far}below its peak of {peak}"
        log.warning(
            f"{fall}. So load_policy, eval and export give the best policy, {path}, as with --best. "
            "For the last one, give --no-best or best=False."
        )

    def _reason_to_sample(self, means: Mapping[str, float]) -> str:
        if self._config.game.self_play:
            return "the policy mixes its moves, and an opponent could exploit one that did not"
        if self._judge.earlier:
            return "the policy plays better by sampling than by its likeliest actions"
        return (
            f"the policy makes {number(means['sampled'])} by sampling, "
            f"and {number(means['likeliest'])} by its likeliest actions"
        )

    def _evidence(self) -> Evidence:
        config, judge, progress, episodes = self._config, self._judge, self._progress, self._progress.episodes
        returns, trend = episodes.returns, episodes.trend
        best = judge.best if judge.best and judge.best.step < progress.env_steps else None
        settings = config.evaluation
        other_task = settings.eval_env or settings.eval_env_kwargs or config.game.has_opponents or progress.env_calls
        alike = bool(len(returns)) and not other_task
        is_new = not (config.run.warm_start or trend.began)
        agents = sum(policy.spaces.seats for policy in self._policies.values())  # each has episodes of its own
        return Evidence(
            steps=int(progress.env_steps * playoff.BUDGET),
            longest=max(agents * episodes.longest, best.longest if best and judge.sees_a_fall else 0),
            typical=agents * episodes.mean_length,
            deviation=episodes.deviation,
            gain=abs(float(trend.end.mean() - trend.start.mean())) if trend.count else 0.0,
            last=max(float(returns.mean()), float(returns[-10:].mean())) if alike else None,
            peak=best.score if best and alike and best.conditions.source == "training" else None,
            fall=best.score.mean - judge.latest.score.mean if best and judge.latest and judge.sees_a_fall else 0.0,
            margin=judge.margin,
            evaluated=judge.source == "evaluation",
            self_play=config.game.self_play,
            doubts_start=bool(alike and is_new and config.actor.held_noise_steps and trend.ends_higher),
        )
