"""Collects the episodes of an evaluation, whether of a game or of an env with one agent, and scores them."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from actorlearner.runs.conditions import Conditions
from actorlearner.runs.console import number
from actorlearner.runs.records import Row, ScoreSummary

log = logging.getLogger(__name__)


@dataclass
class Score:
    """Holds the raw return and the length of each episode."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    capped: int = 0  # how many of them were cut off
    success_rate: float | None = None  # if any ended with info["is_success"]
    policy_returns: dict[str, float] = field(default_factory=dict)  # the means in a game with several policies
    against: str | None = None
    outcomes: dict[str, list[int]] = field(default_factory=dict)  # against that opponent, by the policy's side
    conditions: Conditions | None = None  # what it was measured on
    steps: int = 0  # that the envs took, also in episodes that were not counted

    @property
    def wins(self) -> int:
        return sum(each.count(1) for each in self.outcomes.values())

    @property
    def draws(self) -> int:
        return sum(each.count(0) for each in self.outcomes.values())

    @property
    def losses(self) -> int:
        return sum(each.count(-1) for each in self.outcomes.values())

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def interval(self) -> list[float] | None:
        """Returns Student's 95% confidence interval of the mean, or None for fewer than two episodes."""
        if (count := len(self.returns)) < 2:
            return None
        half = _student(count - 1) * statistics.stdev(self.returns) / math.sqrt(count)
        return [statistics.fmean(self.returns) + side * half for side in (-1, 1)]

    def figures(self, kind: str, **more: float) -> Row:
        """Returns it as metrics, whose names begin with the `kind` of evaluation."""
        figures = {"return": self.mean_return or 0.0, **more}
        figures |= {name: x for name, x in self.describe().items() if name.endswith("_rate") and isinstance(x, float)}
        figures |= {f"return/{name}": mean for name, mean in self.policy_returns.items()}
        return {f"{kind}/{name}": value for name, value in figures.items()}

    def describe(self) -> ScoreSummary:
        count = len(self.returns)
        summary = ScoreSummary(episodes=count, mean_return=self.mean_return, interval=self.interval)
        if self.policy_returns:
            summary["policy_returns"] = self.policy_returns
        if self.outcomes:
            summary |= {"against": self.against, "wins": self.wins, "draws": self.draws, "losses": self.losses}
            summary |= {"win_rate": self.wins / count, "win_rate_interval": _wilson(self.wins, count)}
            summary |= {"draw_rate": self.draws / count, "draw_rate_interval": _wilson(self.draws, count)}
            summary |= {"loss_rate": self.losses / count, "loss_rate_interval": _wilson(self.losses, count)}
            summary["sides"] = {
                side: {"wins": each.count(1), "draws": each.count(0), "losses": each.count(-1)}
                for side, each in self.outcomes.items()
            }
        if self.conditions:
            summary["conditions"] = asdict(self.conditions)
        if self.success_rate is not None:
            summary["success_rate"] = self.success_rate
        return {**summary, "capped": self.capped, "returns": self.returns, "lengths": self.lengths}

    def __str__(self) -> str:
        if self.mean_return is None:
            return "no episode with a finite return"
        text = f"mean return {number(self.mean_return)} over {len(self.returns)} episode{'s' * (len(self.returns) > 1)}"
        text += f", {self.capped} of them capped" if self.capped else ""
        if interval := self.interval:
            spread = f"deviation {number(statistics.pstdev(self.returns))}, from {min(self.returns):g}"
            text += f" (95% interval {' to '.join(map(number, interval))}; {spread} to {max(self.returns):g})"
        text += "" if self.success_rate is None else f"; success rate {self.success_rate:.0%}"
        text += "".join(f"; {name} {number(mean)}" for name, mean in self.policy_returns.items())
        return f"{text}\n{self._results()}" if self.outcomes else text

    def _results(self) -> str:
        parts = []
        for word, count in (("wins", self.wins), ("draws", self.draws), ("losses", self.losses)):
            low, high = _wilson(count, len(self.returns))
            parts.append(f"{count} {word} ({count / len(self.returns):.1%}, 95% interval {low:.1%} to {high:.1%})")
        sides = [
            f"  as {side}: {each.count(1)} wins, {each.count(0)} draws, {each.count(-1)} losses"
            for side, each in self.outcomes.items()
        ]
        return "\n".join([f"against {self.against}: {', '.join(parts)}", *sides])


def _wilson(hits: int, count: int) -> list[float]:
    """Returns Wilson's 95% interval of a rate, which holds near 0 and 1 too."""
    rate = hits / count
    pull = statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [min(1.0, max(0.0, (rate + pull / 2 + side * half) / (1 + pull))) for side in (-1, 1)]


def _student(freedom: int) -> float:
    """Returns the 97.5% point of the t distribution to 0.001: past the first few, by its series in 1 / freedom."""
    if freedom <= 4:
        return (12.7062, 4.3027, 3.1824, 2.7764)[freedom - 1]
    return sum(term / freedom**power for power, term in enumerate((1.95996, 2.37227, 2.82250, 2.55585, 1.58953)))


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
