"""Keeps the most recent episodes of a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.rollout import join_episodes

SUCCESS = "info/is_success"


class Episodes:
    def __init__(self, window: int, saved: Mapping[str, Any] | None = None) -> None:
        self._window = window
        self.count = saved["count"] if saved else 0
        self._reported = self.count
        self._recent = {key: np.array(values) for key, values in saved["recent"].items()} if saved else {}

    def add(self, episodes: Mapping[str, np.ndarray]) -> None:
        if not episodes:
            return
        order = np.argsort(episodes["step"], kind="stable")
        order = order[np.isfinite(episodes["return"][order])]  # a NaN reward leaves its episode without a score
        self.count += len(order)
        kept = max(self._window, 100)
        new = {key: values[order[-kept:]] for key, values in episodes.items() if key not in ("step", "slot")}
        self._recent = {key: values[-kept:] for key, values in join_episodes([self._recent, new]).items()}

    def mean(self, window: int | None = None) -> float | None:
        return float(self._recent["return"][-(window or self._window) :].mean()) if self.count else None

    def standard_error(self) -> float:
        """Returns the standard error of `mean`."""
        returns = self._recent["return"][-self._window :]
        return float(returns.std() / np.sqrt(len(returns)))

    def reach(self, goal: float) -> bool:
        return self.count >= self._window and self._recent["return"][-self._window :].mean() >= goal

    def take(self) -> dict[str, float]:
        """Returns the count of episodes and, if one has ended since the last call, their means over the window."""
        figures: dict[str, float] = {"episodes": self.count}
        if self.count > self._reported:
            self._reported = self.count
            for key, values in list(self._recent.items()):
                if key == SUCCESS:  # an env may set it only when it succeeds
                    values = np.nan_to_num(values)
                if len(finite := values[-self._window :][np.isfinite(values[-self._window :])]):
                    figures[key if key.startswith("info/") else f"episode/{key}"] = float(finite.mean())
                elif not np.isfinite(values).any():
                    del self._recent[key]
        return figures

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "recent": {key: values.tolist() for key, values in self._recent.items()}}
