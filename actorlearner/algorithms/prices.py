"""Sets the price of each cost that has a limit: a Lagrange multiplier under PI control (Stooke et al. 2020).

The controller moves the price's logarithm, by an error that is relative to the limit, over the run's progress. So it
has no gain that depends on a unit, on the size of a batch or on the budget.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.data.moments import AllReduce, Moments
from actorlearner.data.rollout import Rollout
from actorlearner.errors import UsageError, suggestion

_PROPORTIONAL = 1.0
_INTEGRAL = 40.0  # over the whole run
_MOST_FOR_AN_EPISODE = 0.02  # that the integral gains, or a run of few episodes would swing
_FIRST = math.log(0.3)
_RANGE = math.log(1e3)  # on either side of a price that makes costs and rewards equally large
# How far below the limit it aims, relatively, at two points of the run. The late policies then range from safe to bold,
# and the play-off is sure to find one that keeps the limit.
_AIMS = {0.6: 0.08, 1.0: 0.015}
_MEMORY = 0.005  # of the run, over which costs are averaged
_FEWEST_EPISODES = 8  # that they are averaged over
_TREND_MEMORY = 0.05  # of the run, for the longer average
_FALLING = 0.9  # of the excess on that average, below which a cost counts as falling
_EPISODES_TO_DOUBT = 20


def sum_of(key: str) -> str:
    """Returns the name under which episodes and metrics have a cost."""
    return f"info/{key}/sum"


class Price:
    """Steers one cost to its limit."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.aim = 0.0
        self.integral = _FIRST
        self.recent = [0.0, 0.0]  # the sum and the count of the last episodes' costs, which fade
        self.earlier = 0.0  # by how much the cost has passed the limit, on a longer average. A resume forgets it
        self.episodes = Moments(1)
        self.steps = Moments(2)  # of the reward and the cost

    def follow(self, total: float, count: float, elapsed: float) -> None:
        """Takes the cost of so many episodes, which have ended over this part of the run."""
        weight = self.recent[1]
        kept = min(1.0, max(math.exp(-elapsed / _MEMORY), (_FEWEST_EPISODES - count) / (weight or 1)))
        self.recent = [kept * self.recent[0] + total, kept * weight + count]
        excess = self.recent[0] / self.recent[1] - self.limit
        self.earlier += (excess - self.earlier) * (1 - math.exp(-elapsed / _TREND_MEMORY) if weight else 1)
        # While the cost is falling fast, the price is high enough, and the policy only needs time to learn.
        if not 0 < excess < _FALLING * self.earlier:
            gain = min(_INTEGRAL * elapsed, _MOST_FOR_AN_EPISODE * count)
            self.integral = min(max(self.integral + gain * self._error, -_RANGE), _RANGE)

    @property
    def _error(self) -> float:
        """Returns how far the cost lies above its aim, from -1 to 1."""
        if not self.recent[1]:
            return 0.0
        # A cost that varies little beside its limit must still be felt, and a limit of 0 has no size.
        scale = min(filter(None, (abs(self.limit), 3 * math.sqrt(self.episodes.variance[0]))), default=1.0)
        excess = (self.recent[0] / self.recent[1] - self.limit) / scale + self.aim
        return min(max(excess, -1.0), 1.0)

    @property
    def value(self) -> float:
        """Returns the reward that a unit of the cost is worth."""
        reward, cost = (
            math.sqrt(v) or abs(m) or 1.0 for m, v in zip(self.steps.mean, self.steps.variance, strict=True)
        )
        return float(math.exp(self.integral + _PROPORTIONAL * self._error) * reward / cost)


class Prices:
    def __init__(self, limits: Mapping[str, float], all_reduce: AllReduce) -> None:
        self._each = {key: Price(limit) for key, limit in sorted(limits.items())}
        self._all_reduce = all_reduce
        self._unseen = set(limits)  # in any info
        self._progress: float | None = None  # when an episode last ended

    def observe(self, rollout: Rollout, progress: float) -> dict[str, float]:
        """Takes in a batch, and returns the prices to learn from it by. All ranks call this together."""
        ended = len(rollout.episodes.get("return", ()))
        elapsed = 0.0 if self._progress is None else max(0.0, progress - self._progress)
        for key, price in self._each.items():
            price.aim = float(np.interp(progress, list(_AIMS), list(_AIMS.values())))
            costs = np.nan_to_num(rollout.episodes.get(sum_of(key), np.zeros(ended)))
            price.episodes.add(costs[:, None], self._all_reduce)
            price.steps.add(np.stack([rollout.reward, rollout.costs[key]], 2)[rollout.counted], self._all_reduce)
            total, count, seen = self._all_reduce(np.array([costs.sum(), ended, sum_of(key) in rollout.episodes]))
            if count:
                price.follow(float(total), float(count), elapsed)
            if count or self._progress is None:
                self._progress = progress
            if seen:
                self._unseen.discard(key)
            elif key in self._unseen and price.episodes.count >= _EPISODES_TO_DOUBT and not price.episodes.mean[0]:
                others = (name[5:-4] for name in rollout.episodes if name.endswith("/sum"))
                raise UsageError(
                    f"--limit names {key!r}, but no step's info has had such a number.{suggestion(key, others)} "
                    "If the cost is rare, give 0 at the other steps."
                )
        return {key: price.value for key, price in self._each.items()}

    def figures(self) -> dict[str, float]:
        pairs = self._each.items()
        return {f"limit/{key}": x.limit for key, x in pairs} | {f"price/{key}": x.value for key, x in pairs}

    def state_dict(self) -> dict[str, Any]:
        return {
            key: {"integral": x.integral, "recent": x.recent, "episodes": x.episodes.state(), "steps": x.steps.state()}
            for key, x in self._each.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key in self._each.keys() & state.keys():  # a resume may add a limit, or drop one
            price, saved = self._each[key], state[key]
            price.integral, price.recent = saved["integral"], saved["recent"]
            price.episodes.restore(saved["episodes"])
            price.steps.restore(saved["steps"])
