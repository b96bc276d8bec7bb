"""Counts a run's steps, episodes and rollouts, and decides with the other ranks when to update and when to stop."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np

from actorlearner.algorithms.group import Group
from actorlearner.config.schema import RunConfig
from actorlearner.data.rollout import Rollouts, join_episodes
from actorlearner.envs.calls import EnvCall
from actorlearner.learner.episodes import Episodes, EpisodesState, Stage, no_episodes
from actorlearner.learner.estimate import Estimate

_LEAST_WAIT = 30.0  # for a first rollout, before --max-seconds ends a run that has not begun
# The part of --max-seconds that schedules ignore, so that a limit which is never near leaves a run reproducible.
_GRACE = 0.02


@dataclass
class Vote:
    """Holds what one rank brings to a round."""

    signal: int
    out_of_time: bool
    seconds: float
    steps: int | None = None  # of its batch, if it has one
    lag: int = 0
    episodes: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class Decision:
    """Holds every rank's vote, and the hooks that are due by rank 0's clock."""

    votes: list[Vote]
    due: list[str]

    @property
    def update(self) -> bool:
        return all(vote.steps is not None for vote in self.votes)


def agree(group: Group, vote: Vote, due: list[str]) -> Decision:
    ranks = group.gather((vars(vote), due))
    return Decision([Vote(**each) for each, _ in ranks], ranks[0][1])


class ProgressState(TypedDict):
    env_steps: int
    version: int  # batches learned from
    seconds: float
    max_policy_lag: int
    counts: dict[str, int]
    episodes: EpisodesState
    env_calls: list[EnvCall]
    callbacks: list[str]  # their import paths, for a resume


START = ProgressState(
    env_steps=0, version=0, seconds=0.0, max_policy_lag=0, counts={}, episodes=no_episodes(), env_calls=[], callbacks=[]
)


class Progress:
    def __init__(
        self,
        config: RunConfig,
        saved: ProgressState | None,
        signal: Callable[[], int],
        held_noise_steps: int = 0,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """Goes on from what `state` has `saved`. `signal` gives the number of a signal to stop on, or 0."""
        saved = saved or START
        self.config = config
        self._limits = limits or {}
        self.env_steps = saved["env_steps"]
        self.version = saved["version"]
        self.episodes = Episodes(config.episode_window, saved["episodes"], self.env_steps, held_noise_steps)
        self._first_step = self.env_steps
        self.max_lag = saved["max_policy_lag"]
        self.env_calls: tuple[EnvCall, ...] = tuple({**call, "restored": True} for call in saved["env_calls"])
        self.stage = Stage()
        self.stage.follow(self.env_calls, self.version, self.max_lag, self.episodes)
        self.callbacks = list(saved["callbacks"])
        self.signal = 0  # that the ranks have agreed to stop on
        self.clock = Clock(saved["seconds"])
        self._agreed_seconds = self.clock.seconds  # by rank 0's clock, at the last update
        self.stop_reason = self._goal_reached() or ("seconds" if self.clock.has_passed(config.max_seconds) else None)
        self.rollouts = RolloutCounts(saved["counts"], self.version)
        self.received_signal = signal

    @property
    def fraction(self) -> float:
        """Returns how near the run is to --steps or --max-seconds, whichever is nearer. All ranks have the same."""
        by_time = (self._agreed_seconds / (self.config.max_seconds or math.inf) - _GRACE) / (1 - _GRACE)
        return min(1.0, max(self.env_steps / self.config.steps, by_time))

    def has_passed(self, every: int | None, since: int) -> bool:
        """Says whether the run has reached a new multiple of `every` steps after the step `since`."""
        return bool(every and self.env_steps // every > since // every)

    def training_return(self) -> Estimate | None:
        """Returns the mean of the recent returns, if there are any.

        While most steps belong to episodes that are still going, those that have ended are the short ones. Their mean
        may then be off by any amount. So it may while some are from an earlier stage of a curriculum.
        """
        episodes = self.episodes
        if not len(episodes.returns):
            return None
        score = Estimate.of(episodes.returns)
        are_short = 2 * episodes.steps < self.env_steps - self._first_step and episodes.mean_length < episodes.longest
        return score._replace(error=math.inf) if are_short or not self.stage.is_settled else score

    def vote(self, batch: Rollouts | None) -> Vote:
        if batch:
            self.clock.start(ago=batch.env_seconds + batch.inference_seconds)
        vote = Vote(self.received_signal(), self.clock.has_passed(self.config.max_seconds), self.clock.seconds)
        if batch:
            vote.steps = batch.steps
            vote.lag = self.version - batch.version
            vote.episodes = batch.episodes
        return vote

    def add(self, decision: Decision) -> None:
        """Counts the batches that the ranks have just learned from."""
        self.max_lag = max(self.max_lag, *(vote.lag for vote in decision.votes))
        self.env_steps += sum(vote.steps or 0 for vote in decision.votes)
        tables = [
            vote.episodes | {"slot": vote.episodes["slot"] * len(decision.votes) + rank}  # a number for each env
            for rank, vote in enumerate(decision.votes)
            if vote.episodes
        ]
        self.episodes.add(join_episodes(tables), self.env_steps)
        self.version += 1
        self.stage.follow(self.env_calls, self.version, self.max_lag, self.episodes)
        self._agreed_seconds = decision.votes[0].seconds

    def goes_on(self, decision: Decision) -> bool:
        """Stops the run if a round has given a reason to, and says whether it goes on."""
        self.signal = max(vote.signal for vote in decision.votes)
        reason = "signal" if self.signal else "seconds" if decision.votes[0].out_of_time else self._goal_reached()
        if reason:
            self.stop(reason)
        return not reason

    def stop(self, reason: str) -> None:
        self.stop_reason = reason
        self.clock.stop()

    def _goal_reached(self) -> str | None:
        goal = self.config.stop_at_return
        returns = self.episodes.returns
        if goal is not None and len(returns) >= self.config.episode_window and returns.mean() >= goal:
            costs = self.episodes.mean_costs(self._limits)
            if all(costs[key] <= limit for key, limit in self._limits.items()):
                return "return"
        return "steps" if self.env_steps >= self.config.steps else None

    def state(self) -> ProgressState:
        return {
            "env_steps": self.env_steps,
            "version": self.version,
            "seconds": self.clock.seconds,
            "max_policy_lag": self.max_lag,
            "counts": dict(self.rollouts.total()),
            "episodes": self.episodes.state(),
            "env_calls": list(self.env_calls),
            "callbacks": self.callbacks,
        }


class Clock:
    """Counts the seconds of training, which start with the first rollout."""

    def __init__(self, earlier: float) -> None:
        self.started: float | None = None
        self._earlier = earlier  # of the starts before a resume
        self._made = time.monotonic()
        self._stopped: float | None = None

    @property
    def now(self) -> float:
        return self._stopped or time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier + (0 if self.started is None else self.now - self.started)

    def start(self, ago: float) -> None:
        self.started = self.started or max(self._made, self.now - ago)

    def stop(self) -> None:
        self._stopped = self.now

    def has_passed(self, limit: float | None) -> bool:
        """Says whether the limit is reached, or no rollout has come in about as long."""
        if limit is None:
            return False
        return self.seconds >= limit or (self.started is None and self.now - self._made > max(limit, _LEAST_WAIT))


class RolloutCounts:
    """Adds up the rollouts that were received, trained, dropped and queued, and the restarts of actors."""

    def __init__(self, saved: Mapping[str, int], first_version: int) -> None:
        self.first_version = first_version
        self.by_rank: dict[int, Mapping[str, int]] = {}  # since this start
        self._earlier = Counter(saved)
        self._earlier["dropped"] += self._earlier.pop("queued", 0)

    def total(self) -> Counter[str]:
        return sum(map(Counter, self.by_rank.values()), self._earlier)
