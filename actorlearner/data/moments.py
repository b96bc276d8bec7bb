"""Keeps a running mean and variance in float64."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Sums an array over the learner ranks.
AllReduce = Callable[[np.ndarray], np.ndarray]


class Moments:
    def __init__(self, size: int) -> None:
        self.count = 0.0
        self.mean = np.zeros(size)
        self.variance = np.zeros(size)

    def add(self, rows: np.ndarray, all_reduce: AllReduce, weight: float = 1.0) -> None:
        """Adds `rows` [N, size], each `weight` times. All ranks call this together, with or without rows."""
        centre = self.mean if self.count else _rough_mean(rows, all_reduce)
        offsets, ones = rows - centre, np.ones(len(rows))
        sums = np.concatenate([[len(rows)], ones @ offsets, ones @ np.square(offsets, out=offsets)])
        sums = all_reduce(weight * sums)
        if sums[0] and np.isfinite(sums).all():
            count = self.count + sums[0]
            shift, squares = sums[1:].reshape(2, -1) / count
            self.variance = np.maximum(self.variance * (self.count / count) + squares - shift**2, 0)
            self.count, self.mean = float(count), centre + shift

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean.tobytes(), "variance": self.variance.tobytes()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self.mean, self.variance = np.frombuffer(state["mean"]), np.frombuffer(state["variance"])


def spread_of(returns: Moments) -> float:
    """Returns what normalised rewards are divided by."""
    # The mean counts too, so that returns which are large and all but equal are not blown up.
    return float(np.sqrt(returns.variance + (returns.mean / 3) ** 2 + 1e-16)[0])


def _rough_mean(rows: np.ndarray, all_reduce: AllReduce) -> np.ndarray:
    """Returns a centre for the first rows, since squares that are taken far from their mean lose a small variance."""
    sums = all_reduce(np.concatenate([[len(rows)], rows.sum(0, dtype=float)]))
    return sums[1:] / max(sums[0], 1)
