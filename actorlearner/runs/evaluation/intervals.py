"""Estimates a mean over episodes and, where several runs have played them, over those runs' seeds too."""

import math
from typing import NamedTuple

import numpy as np

from actorlearner.runs.console import number


class Mean(NamedTuple):
    mean: float
    interval: list[float] | None  # of 95%; None if one value is all there is

    def beyond_rounding(self, size: float) -> "Mean":
        """Returns a difference of figures of this size, or none if sums in another order would explain it."""
        is_rounding = self.interval and max(map(abs, self.interval)) < 1e-9 * size
        return Mean(0.0, [0.0, 0.0]) if is_rounding else self

    @property
    def is_clear(self) -> bool:
        """Says whether chance does not explain its distance from 0."""
        return bool(self.interval and (self.interval[0] > 0 or self.interval[1] < 0))

    @property
    def span(self) -> str:
        return " to ".join(map(number, self.interval)) if self.interval else "-"


def of_values(values: np.ndarray, *further: np.ndarray) -> Mean:
    """Returns the mean of `values`. Each of `further` is a sample whose mean adds its own uncertainty.

    The degrees of freedom are Satterthwaite's.
    """
    mean = float(values.mean())
    samples = [each for each in (values, *further) if len(each) > 1]
    if len(values) < 2:
        return Mean(mean, None)
    variances = [float(each.var(ddof=1)) / len(each) for each in samples]
    if not (total := sum(variances)):
        return Mean(mean, [mean, mean])
    freedom = 1 / sum(
        (variance / total) ** 2 / (len(each) - 1) for variance, each in zip(variances, samples, strict=True)
    )
    half = _student(max(1, int(freedom + 1e-6))) * math.sqrt(total)
    return Mean(mean, [mean - half, mean + half])


def of_table(table: np.ndarray) -> Mean:
    """Returns the mean of [seeds, episodes]."""
    return of_values(table.mean(0), table.mean(1))


def of_difference(first: np.ndarray, second: np.ndarray) -> Mean:
    """Returns how far one table of [seeds, episodes] lies above another, on the same episodes."""
    return of_values(first.mean(0) - second.mean(0), first.mean(1), second.mean(1))


def _student(freedom: int) -> float:
    """Returns the 97.5% point of the t distribution to 0.001: past the first few, by its series in 1 / freedom."""
    if freedom <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[freedom - 1]
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))
