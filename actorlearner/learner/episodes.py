"""Keeps the most recent episodes of a run."""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from actorlearner.data.rollout import join_episodes
from actorlearner.learner.trend import Trend, TrendState

SUCCESS = "info/is_success"


class EpisodesState(TypedDict):
    count: int
    recent: dict[str, list[float]]
    trend: TrendState | None  # None begins one
    starts_afresh: bool  # whether the trend is the whole of this task's, and no earlier returns are missing from it


def no_episodes(count: int = 0) -> EpisodesState:
    """Returns the state at the start of a task, after `count` episodes of others."""
    return EpisodesState(count=count, recent={}, trend=None, starts_afresh=True)


class Episodes:
    def __init__(self, window: int, saved: EpisodesState, env_steps: int = 0, held_noise_steps: int = 0) -> None:
        """Goes on from what `state` has `saved`, at this step of the run."""
        self._window = window
        self.count = saved["count"]
        self._reported = self.count
        self._recent = {key: np.array(values) for key, values in saved["recent"].items()}
        self.trend = Trend(saved["trend"], env_steps, held_noise_steps)
        self.starts_afresh = saved["starts_afresh"]
        self.steps = 0  # of the episodes that have ended since this start

    def add(self, episodes: Mapping[str, np.ndarray], env_steps: int = 0) -> None:
        if not episodes:
            return
        order = np.argsort(episodes["step"], kind="stable")
        order = order[np.isfinite(episodes["return"][order])]  # a NaN reward leaves its episode without a score
        self.count += len(order)
        self.steps += int(episodes["length"][order].sum())
        totals = episodes.get("team_return", episodes["return"])  # in a game, one agent of each match has it
        whole = order[np.isfinite(totals[order])]
        self.trend.add(episodes["slot"][whole], totals[whole], env_steps)
        kept = max(self._window, 100)
        new = {key: values[order[-kept:]] for key, values in episodes.items() if key not in ("step", "slot")}
        self._recent = {key: values[-kept:] for key, values in join_episodes([self._recent, new]).items()}

    def mean(self, window: int | None = None) -> float | None:
        return float(self._recent["return"][-(window or self._window) :].mean()) if len(self.returns) else None

    @property
    def returns(self) -> np.ndarray:
        """Returns those of the window."""
        return self._column("return")

    @property
    def deviation(self) -> float | None:
        return float(self.returns.std(ddof=1)) if len(self.returns) > 1 else None

    @property
    def longest(self) -> int:
        return int(self._column("length").max(initial=0))

    @property
    def mean_length(self) -> float:
        return float(self._column("length").mean()) if len(self.returns) else 0.0

    def _column(self, key: str) -> np.ndarray:
        return self._recent[key][-self._window :] if key in self._recent else np.zeros(0)

    def reach(self, goal: float) -> bool:
        return len(self.returns) >= self._window and self.returns.mean() >= goal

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

    def state(self) -> EpisodesState:
        recent = {key: values.tolist() for key, values in self._recent.items()}
        return {"count": self.count, "recent": recent, "trend": self.trend.state(), "starts_afresh": self.starts_afresh}
