"""Adds up the numbers in the envs' infos over each episode."""

import numpy as np

from actorlearner.envs.adapters.infos import Info, Infos, numbers_in, step_numbers

MOST_SUMS = 64  # keys, so that a huge info neither slows the steps nor floods the metrics
_PLAIN = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.bool_})


class InfoSums:
    """Keeps a sum for each env and key. A step that lacks a key adds nothing to it."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Lists are quicker for infos that come one by one, and arrays for those that come batched.
        self._listed: dict[str, list[float]] = {}
        self._batched: dict[str, np.ndarray] = {}

    def add(self, infos: Infos, valid: np.ndarray, ended: np.ndarray) -> None:
        if isinstance(infos, list):
            for row, info in enumerate(infos):
                if info and valid[row]:
                    self._add_one(row, info.get("final_info", info))
            return
        for key, values in step_numbers(infos, ended).items():
            if key in self._batched or len(self._batched) < MOST_SUMS:
                self._batched[key] = self._batched.get(key, 0) + np.where(valid & ~np.isnan(values), values, 0)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the sums of the episodes that have ended in `rows`, by their metrics' names, and starts anew."""
        found = {}
        for key, array in self._batched.items():
            found[key], array[rows] = array[rows], 0
        for key, sums in self._listed.items():
            found[key] = found.get(key, 0) + np.array([sums[row] for row in rows.tolist()])
            for row in rows.tolist():
                sums[row] = 0.0
        return {f"info/{key}/sum": sums for key, sums in found.items()}

    def _add_one(self, row: int, info: Info) -> None:
        listed = self._listed
        for key, value in info.items():
            if key in listed and type(value) in _PLAIN:  # as nearly all are, at each step
                listed[key][row] += float(value) if value == value else 0.0
            elif type(value) is not str and not getattr(value, "shape", ()):
                for name, number in numbers_in({key: value}).items():
                    if name not in listed and len(listed) < MOST_SUMS:
                        listed[name] = [0.0] * self._size
                    if name in listed and number == number:
                        listed[name][row] += number
