"""A running mean and variance in float64."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Sums an array over the learner ranks.
Total = Callable[[np.ndarray], np.ndarray]


class Moments:
    def __init__(self, size: int) -> None:
        self.count, self.mean, self.variance = 0.0, np.zeros(size), np.zeros(size)

    def add(self, rows: np.ndarray, total: Total, weight: float = 1.0) -> None:
        """`rows` is [N, size], and each counts `weight` times. All ranks call this together, with or without rows."""
        offsets, ones = rows - self.mean, np.ones(len(rows))
        sums = total(weight * np.concatenate([[len(rows)], ones @ offsets, ones @ np.square(offsets, out=offsets)]))
        if sums[0] and np.isfinite(sums).all():
            count = self.count + sums[0]
            shift, squares = sums[1:].reshape(2, -1) / count
            self.variance = np.maximum(self.variance * (self.count / count) + squares - shift**2, 0)
            self.count, self.mean = float(count), self.mean + shift

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean.tobytes(), "variance": self.variance.tobytes()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self.mean, self.variance = np.frombuffer(state["mean"]), np.frombuffer(state["variance"])
