"""Holds what a search has found, and puts it into words and tables."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from optuna.distributions import BaseDistribution

from actorlearner.runs.console import number
from actorlearner.runs.evaluation import intervals
from actorlearner.runs.evaluation.intervals import Mean

DEFAULTS = 0  # their trial
Ending = Literal["finished", "cut short", "failed", "broke a limit", "unfinished"]


class Trial(NamedTuple):
    number: int
    settings: Mapping[str, Any]
    ending: Ending
    score: float | None  # in its test or, if it was cut short, in training by then


@dataclass(frozen=True)
class Findings:
    env: str
    varied: Mapping[str, BaseDistribution]
    trials: list[Trial]
    importances: Mapping[str, float]
    leader: int | None
    reruns: Mapping[int, list[float]]  # the scores of the leader and of the defaults, on seeds that chose neither
    failures: int  # of the leader's reruns

    @property
    def gain(self) -> Mean | None:
        """Returns the leader's lead over the defaults, if both have been run again twice or more."""
        ours, theirs = (np.array(self.reruns.get(each or 0, [])) for each in (self.leader, DEFAULTS))
        if not self.leader or min(len(ours), len(theirs)) < 2:
            return None
        return intervals.of_values(ours - theirs.mean(), theirs).beyond_rounding(np.abs(ours).mean())

    @property
    def winner(self) -> int:
        gain = self.gain
        return (
            self.leader if self.leader and gain and gain.is_clear and gain.mean > 0 and not self.failures else DEFAULTS
        )

    @property
    def verdict(self) -> str:
        if not self.leader:
            return "No trial beside the defaults has a score, so they stay. Give the search more time."
        if not (gain := self.gain):
            return f"Trial {self.leader} leads, but could not be run again, so the defaults stay. Give it more time."
        ours, theirs = (number(statistics.fmean(self.reruns[each])) for each in (self.leader, DEFAULTS))
        figures = f"{ours} against {theirs} on fresh seeds (95% interval of the difference: {gain.span})"
        if self.winner:
            return f"Trial {self.leader} clearly beats the defaults, with {figures}."
        failures = f", and {self.failures} of its runs failed or broke a limit" * bool(self.failures)
        return (
            f"Nothing clearly beats the defaults. The best of the others, trial {self.leader}, has {figures}{failures}."
        )

    def trial_rows(self) -> list[tuple[str, ...]]:
        """Returns a table of the trials, the best first."""
        rows = [("trial", "return", "", *self.varied)]
        for trial in sorted(self.trials, key=lambda each: (each.ending != "finished", -(each.score or 0))):
            name = f"{trial.number} (defaults)" if trial.number == DEFAULTS else str(trial.number)
            values = (trial.settings.get(option, "") for option in self.varied)
            shown = (f"{value:.3g}" if isinstance(value, float) else str(value) for value in values)
            score = "" if trial.score is None else number(trial.score)
            rows.append((name, score, trial.ending * (trial.ending != "finished"), *shown))
        return rows

    def rerun_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("trial", "mean return", "95% interval", "each seed")]
        for trial, scores in self.reruns.items():
            mean = intervals.of_values(np.array(scores))
            rows.append((str(trial or "defaults"), number(mean.mean), mean.span, ", ".join(map(number, scores))))
        return rows
