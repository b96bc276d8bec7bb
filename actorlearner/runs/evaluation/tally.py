"""Collects the episodes of one evaluation, whether of a game or of an env with one agent, and scores them."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from actorlearner.runs.evaluation.score import Score

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    place: tuple[int, int]  # in the score, which does not depend on when the episodes end
    total: float
    length: int
    capped: bool
    success: float  # NaN if the env did not say
    by_policy: Sequence[tuple[str, float]] = ()  # in a game, the policy and the return of each of our agents
    outcome: tuple[str, int] | None = None  # against an opponent, our side and 1, 0 or -1


@dataclass
class Tally:
    """Is filled by whoever steps the envs, and tells them whether to go on."""

    wanted: int
    watch: Callable[[], bool] | None
    most_steps: int | None
    episodes: list[Episode] = field(default_factory=list)
    steps: int = 0
    _told: float = field(default_factory=time.monotonic)

    @property
    def left(self) -> int:
        return self.wanted - len(self.episodes)

    def allows(self, steps: int) -> bool:
        return not self.most_steps or self.steps + steps <= self.most_steps

    def goes_on(self) -> bool:
        """Is asked before each step. It shows a frame or, now and then, says what is being waited for."""
        if self.watch:
            return self.watch()
        if time.monotonic() - self._told > 30:
            self._told = time.monotonic()
            log.info(f"waiting for {self.left} episodes to end, or to reach --max-episode-steps")
        return True

    def score(self) -> Score:
        kept = sorted((each for each in self.episodes if math.isfinite(each.total)), key=lambda each: each.place)
        if lost := len(self.episodes) - len(kept):
            log.warning(f"{lost} of {len(self.episodes)} episodes have no finite return, and are left out")
        score = Score(steps=self.steps)
        by_policy: dict[str, list[float]] = {}
        for episode in kept:
            score.returns.append(episode.total)
            score.lengths.append(episode.length)
            score.capped += episode.capped
            for name, total in episode.by_policy:
                by_policy.setdefault(name, []).append(total)
            if episode.outcome:
                score.outcomes.setdefault(episode.outcome[0], []).append(episode.outcome[1])
        if len(by_policy) > 1:
            score.policy_returns = {name: statistics.fmean(totals) for name, totals in by_policy.items()}
        if successes := [each.success for each in kept if not math.isnan(each.success)]:
            score.success_rate = float(sum(successes)) / len(kept)
        return score
