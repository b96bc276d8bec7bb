"""Keeps the most recent episodes of a run, and tells which stage of a curriculum they belong to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import numpy as np

from actorlearner.algorithms.prices import sum_of
from actorlearner.data.rollout import join_episodes
from actorlearner.envs.calls import EnvCall
from actorlearner.learner.estimate import Estimate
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
        self.trend = Trend.rebuild(saved["trend"], env_steps, held_noise_steps)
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

    def mean_costs(self, keys: Iterable[str]) -> dict[str, float]:
        """Returns the mean over the window of each episode's sum of these keys of the info."""
        return {key: float(np.nansum(self._column(sum_of(key)))) / max(1, len(self.returns)) for key in keys}

    @property
    def have_one_length(self) -> bool:
        return len(self.returns) > 1 and not np.ptp(self._column("length"))

    @property
    def have_grown_shorter(self) -> bool:
        """Says whether the recent episodes are shorter than the mean of all, by more than chance explains."""
        lengths = self._column("length")
        return len(lengths) > 1 and Estimate(self.steps / self.trend.count, 0).beats(Estimate.of(lengths), 4)

    def _column(self, key: str) -> np.ndarray:
        return self._recent[key][-self._window :] if key in self._recent else np.zeros(0)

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


class Stage:
    """Tells the stages of a curriculum apart, since the training returns of one say nothing of another's.

    Each call to the envs begins a new stage, unless it only sets again what it set before.
    """

    def __init__(self) -> None:
        self.number = 0
        self.is_settled = True  # whether the recent episodes were all played in this stage
        self._calls = 0
        self._arguments: dict[str, str] = {}  # of each method's last call
        self._version = 0  # of the run when the stage began
        self._episodes = 0  # that had ended before all envs had heard of it

    def follow(self, calls: Sequence[EnvCall], version: int, lag: int, episodes: Episodes) -> None:
        """Takes all the calls so far, and the run's version and largest policy lag, after each batch."""
        for call in calls[self._calls :]:
            method = call["method"]
            arguments = call["arguments"]
            if not (method.startswith("set") and self._arguments.get(method) == arguments):
                self.number += 1
                self.is_settled = False
                self._version = version
            self._arguments[method] = arguments
        self._calls = len(calls)
        if self.is_settled:
            return
        if version <= self._version + lag:
            self._episodes = episodes.count
        # Each env was in the middle of an episode, and those take about two rounds to end.
        self.is_settled = episodes.count >= self._episodes + 2 * episodes.trend.envs + max(1, len(episodes.returns))
