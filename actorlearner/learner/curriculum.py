"""Tells the stages of a curriculum apart, since the training returns of one say nothing of another's."""

from collections.abc import Sequence

from actorlearner.envs.calls import EnvCall
from actorlearner.learner.episodes import Episodes


class Stage:
    """Follows a run's calls to its envs. Each begins a new stage, unless it only sets again what it set before."""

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
