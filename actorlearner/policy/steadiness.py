"""Keeps a normaliser from blowing up readings that have been steady, whose weights have learned nothing yet."""

from collections.abc import Mapping

import numpy as np

from actorlearner.data.moments import AllReduce, Moments

_FADE = 0.25  # the fraction of all rows that must lie after an entry's first change, for it to have its full weight
_RECENT = 0.5  # the fraction of all rows after which a first change is a recent one
_FIELDS = ("usual", "steady_rows", "changed_rows")


class Steadiness:
    """Follows the entries that did not vary in the first batch. Rounding in their `dtype` is no variation."""

    def __init__(self, size: int, dtype: np.dtype) -> None:
        # A float64 is centred on the sum of two float32s, which resolves 48 bits.
        self._resolution = max(float(np.finfo(dtype).eps), 2.0**-48) if dtype.kind == "f" else 2.0**-53
        self._begun = False
        self.usual = np.zeros(size)  # the value that each kept
        self.steady_rows = np.zeros(size)  # for how many rows it kept it
        self.changed_rows = np.zeros(size)  # in how many it has had another since

    def add(self, rows: np.ndarray, moments: Moments, all_reduce: AllReduce, weight: float) -> None:
        """Takes in `rows` [N, size], which `moments` already has. All ranks call this together."""
        first, followed = not self._begun, self.steady_rows > 0
        self._begun = True
        if not (first or followed.any()):
            return
        steady = (first | followed) & (np.sqrt(moments.variance) <= self._resolution * np.abs(moments.mean))
        self.usual[steady], self.steady_rows[steady] = moments.mean[steady], moments.count
        if (changing := followed & ~steady).any():
            usual = self.usual[changing]
            changed = np.abs(rows[:, changing] - usual) > self._resolution * np.abs(usual)
            self.changed_rows[changing] += all_reduce(weight * changed.sum(0, dtype=float))

    def damping(self, count: float) -> np.ndarray:
        """Returns what each standardised entry is multiplied by after `count` rows, from 0 to 1.

        A steady entry gets 0, and fades in once it changes. A change that has been seen n times is at most n in size.

        Entries that rested at 0 are like the cells of a sparse board, where each first sight is worth learning from.
        They count in full once they have changed. While new ones keep turning up, so do those that are yet to.
        """
        followed = self.steady_rows > 0
        if not followed.any():
            return np.ones_like(self.usual)
        age = (1 - self.steady_rows / count) / _FADE
        familiarity = self.changed_rows * np.sqrt(self.changed_rows / count)  # standardised, its size is sqrt(count/n)
        cells, changed = self.usual == 0, self.changed_rows > 0
        discovering = (cells & changed & (self.steady_rows >= _RECENT * count)).any()
        return np.where(~followed | cells & (changed | discovering), 1, np.minimum(age, familiarity).clip(0, 1))

    def state(self) -> dict[str, bytes]:
        return {name: getattr(self, name).tobytes() for name in _FIELDS} if self.steady_rows.any() else {}

    def restore(self, state: Mapping[str, bytes]) -> None:
        for name in _FIELDS:
            setattr(self, name, np.frombuffer(state[name]).copy() if name in state else np.zeros_like(self.usual))
