"""Samples in proportion to weights, a batch at a time."""

import numpy as np

# Wide, so that a million leaves take four NumPy steps and not twenty.
_FAN = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # leaves first
        while not self._levels or size > 1:
            size = -(-size // _FAN)
            self._levels.append(np.zeros((size, _FAN)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, index: np.ndarray, weights: np.ndarray | float) -> None:
        for level in self._levels:
            level.reshape(-1)[index] = weights
            # Summed afresh and not adjusted, so that rounding errors cannot build up.
            index = np.unique(index // _FAN)
            weights = level[index].sum(1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Returns the leaves at these fractions, 0 to 1, of the total, and never one whose weight is zero."""
        index = np.zeros(len(fractions), int)
        rows = np.arange(len(fractions))
        rest = fractions * self.total
        for level in reversed(self._levels):
            children = level[index]
            ends = children.cumsum(1)
            rest = rest.clip(np.finfo(float).smallest_subnormal, ends[:, -1])
            child = (ends < rest[:, None]).sum(1)
            rest = rest - (ends[rows, child] - children[rows, child])
            index = index * _FAN + child
        return index
