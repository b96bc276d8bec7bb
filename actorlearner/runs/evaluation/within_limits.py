"""Finds out, at a run's end, which of some policies earns most within the limits, and whether it must sample for that.

All play a few episodes, and the promising ones then play more.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from actorlearner.learner.estimate import Estimate
from actorlearner.runs import limits
from actorlearner.runs.evaluation.score import Score

BUDGET = 1 / 4  # of the run's steps
_KEPT = (4, 2)  # contenders, after each round but the last
_EPISODES = (3, 1000)  # of one contender in one round


class Choice(NamedTuple):
    step: int  # of the policy
    samples: bool
    score: Estimate
    costs: dict[str, float]
    steps: int  # that the play-off took


@dataclass
class _Contender:
    step: int
    samples: bool
    returns: list[float] = field(default_factory=list)
    costs: dict[str, list[float]] = field(default_factory=dict)

    def costs_at(self, errors: float) -> dict[str, float]:
        """Returns each mean cost, moved by so many standard errors."""
        estimates = {key: Estimate.of(values, 0.0) for key, values in self.costs.items()}
        return {key: each.mean + errors * each.error for key, each in estimates.items()}


def choose(
    steps: list[int],
    bounds: Mapping[str, float],
    episodes: int | None,
    play: Callable[[int, bool, int, int], Score],
    by_return: bool = True,
) -> Choice | None:
    """Chooses among the policies of these `steps`, with about so many `episodes` in all, or in one round of fixed ones.

    `play(step, samples, episodes, round)` scores one. Unless the choice is `by_return`, the later policy is the better.
    """
    left = [_Contender(step, samples) for step in steps for samples in (False, True)]
    rounds = _KEPT if episodes else ()
    taken = 0

    def ranked(errors: float) -> list[_Contender]:
        def rank(each: _Contender) -> tuple[float, float]:
            merit = Estimate.of(each.returns).mean if by_return else each.step
            return limits.excess(bounds, each.costs_at(errors)), -merit

        return sorted(left, key=rank)

    for number in range(len(rounds) + 1):
        count = min(max((episodes or 0) // (len(rounds) + 1) // len(left), _EPISODES[0]), _EPISODES[1])
        for each in left:
            score = play(each.step, each.samples, count, number)
            taken += score.steps
            each.returns += score.returns
            for key in bounds:
                each.costs[key] = each.costs.get(key, []) + score.info.get(key, [0.0] * len(score.returns))
        if not (left := [each for each in left if each.returns]):
            return None
        if number < len(rounds):  # the hopeful ones go on, and with them the best that is safe
            safe = ranked(2)[0]
            left = [safe, *(each for each in ranked(-0.5) if each is not safe)][: rounds[number] + 1]
    sure = ranked(1)[0]
    best = ranked(0)[0] if limits.excess(bounds, sure.costs_at(1)) else sure
    return Choice(best.step, best.samples, Estimate.of(best.returns), best.costs_at(0), taken)
