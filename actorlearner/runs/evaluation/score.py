"""Collects the episodes of an evaluation, whether of a game or of an env with one agent, and scores them."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from actorlearner.learner.episodes import SUCCESS
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.console import number
from actorlearner.runs.evaluation import intervals
from actorlearner.runs.records import Row, ScoreSummary

log = logging.getLogger(__name__)
Value = TypeVar("Value")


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
    info: dict[str, list[float]] = field(default_factory=dict)  # for each number in the info, each episode's sum
    last_info: dict[str, list[float]] = field(default_factory=dict)  # and its value at the last step, or NaN
    places: list[tuple[int, int]] = field(default_factory=list)  # which episodes these are, among those asked for
    seeds: dict[int, "Score"] = field(default_factory=dict)  # if each episode's figures are the mean of several runs'

    def mean_info(self, keys: Iterable[str]) -> dict[str, float]:
        """Returns the mean over the episodes of each key's sum."""
        return {key: statistics.fmean(self.info.get(key) or [0.0]) for key in keys}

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
        """Returns the mean over the episodes, or None if there is none."""
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def interval(self) -> list[float] | None:
        """Returns the 95% confidence interval of the mean, or None for fewer than two episodes."""
        return intervals.of_table(self.table()).interval if self.returns else None

    def table(self, key: str | None = None, last: bool = False) -> np.ndarray:
        """Returns [seeds, episodes] of the returns, or of the sums or `last` values of a key of the info."""
        if self.seeds:
            return np.concatenate([each.table(key, last) for each in self.seeds.values()])
        absent = [math.nan if last else 0.0] * len(self.returns)
        return np.array([self.returns if key is None else (self.last_info if last else self.info).get(key, absent)])

    def on(self, places: Container[tuple[int, int]]) -> "Score":
        """Returns it with only those episodes."""

        def kept(values: list[Value]) -> list[Value]:
            return [value for value, place in zip(values, self.places, strict=True) if place in places]

        return replace(
            self,
            returns=kept(self.returns),
            lengths=kept(self.lengths),
            places=kept(self.places),
            info={key: kept(values) for key, values in self.info.items()},
            last_info={key: kept(values) for key, values in self.last_info.items()},
            seeds={seed: each.on(places) for seed, each in self.seeds.items()},
        )

    @classmethod
    def over_seeds(cls, scores: Mapping[int, "Score"]) -> "Score":
        """Joins the scores of several runs on the same episodes."""
        common = set.intersection(*(set(each.places) for each in scores.values()))
        seeds = {seed: each.on(common) for seed, each in scores.items()}
        first, *_ = each = list(seeds.values())
        joined = cls(seeds=seeds, places=first.places, against=first.against, conditions=first.conditions)
        joined.returns = joined.table().mean(0).tolist()
        joined.lengths = np.mean([one.lengths for one in each], 0).round().astype(int).tolist()
        joined.capped = max(one.capped for one in each)
        joined.steps = sum(one.steps for one in each)
        joined.info = {key: joined.table(key).mean(0).tolist() for one in each for key in one.info}
        joined.last_info = {key: joined.table(key, True).mean(0).tolist() for one in each for key in one.last_info}
        if any(one.success_rate is not None for one in each):
            joined.success_rate = statistics.fmean(one.success_rate or 0 for one in each)
        return joined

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
        if self.seeds:
            summary["seeds"] = {str(seed): each.mean_return for seed, each in self.seeds.items()}
        if self.info:
            summary["info"] = self.info
        if last := self.last_info.items():
            summary["last_info"] = {key: [x if math.isfinite(x) else None for x in values] for key, values in last}
        return {**summary, "capped": self.capped, "returns": self.returns, "lengths": self.lengths}

    def __str__(self) -> str:
        if self.mean_return is None:
            return "no episode with a finite return"
        text = f"mean return {number(self.mean_return)} over {len(self.returns)} episode{'s' * (len(self.returns) > 1)}"
        text += f" and {len(self.seeds)} seeds" if self.seeds else ""
        text += f", {self.capped} of them capped" if self.capped else ""
        if interval := self.interval:
            spread = f"deviation {number(statistics.pstdev(self.returns))}, from {number(min(self.returns))}"
            text += f" (95% interval {' to '.join(map(number, interval))}; {spread} to {number(max(self.returns))})"
        text += "" if self.success_rate is None else f"; success rate {self.success_rate:.0%}"
        text += "".join(f"; {name} {number(mean)}" for name, mean in self.policy_returns.items())
        text += "".join(f"\n  seed {seed}: {each}" for seed, each in self.seeds.items())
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


class Episode(NamedTuple):
    place: tuple[int, int]  # in the score, which does not depend on when the episodes end
    total: float
    length: int
    capped: bool
    info: Mapping[str, float]  # its last numbers as "info/<key>" and their sums as "info/<key>/sum", or NaN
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
            score.places.append(episode.place)
            for name, total in episode.by_policy:
                by_policy.setdefault(name, []).append(total)
            if episode.outcome:
                score.outcomes.setdefault(episode.outcome[0], []).append(episode.outcome[1])
        if len(by_policy) > 1:
            score.policy_returns = {name: statistics.fmean(totals) for name, totals in by_policy.items()}
        names = dict.fromkeys(name for each in kept for name, x in each.info.items() if not math.isnan(x))
        for name in names:
            values = [each.info.get(name, math.nan) for each in kept]
            if name.endswith("/sum") and f"{name}/sum" not in names:
                score.info[name[5:-4]] = [0.0 if math.isnan(x) else x for x in values]
            else:
                score.last_info[name[5:]] = values
        ended = (each.info.get(SUCCESS, math.nan) for each in kept if not each.capped)
        if successes := [success for success in ended if not math.isnan(success)]:
            score.success_rate = float(sum(successes)) / len(kept)
        return score
