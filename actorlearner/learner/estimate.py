"""Holds a mean with its standard error, which is what policies are compared by."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    mean: float
    error: float  # infinite if nothing is known of it

    @classmethod
    def of(cls, returns: Sequence[float] | np.ndarray, least_deviation: float | None = None) -> "Estimate":
        """Estimates a mean return. A few episodes may agree by chance, which `least_deviation` guards against."""
        own = float(np.std(returns, ddof=1)) if len(returns) > 1 else math.inf if least_deviation is None else 0.0
        return cls(float(np.mean(returns)), max(own, least_deviation or 0.0) / math.sqrt(len(returns)))

    def noise(self, other: "Estimate") -> float:
        """Returns the standard error of the difference."""
        return math.hypot(self.error, other.error)

    def beats(self, other: "Estimate", errors: float, margin: float = 0.0) -> bool:
        """Says whether it is higher by so many standard errors, and by the `margin`."""
        return self.mean - other.mean > max(errors * self.noise(other), margin, 1e-6 * abs(self.mean))
