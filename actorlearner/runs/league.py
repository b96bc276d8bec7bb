"""Keeps a policy's opponents: who they are, how hard they are, and how it rates against its past selves."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch

from actorlearner.config.schema import GameConfig
from actorlearner.data.rollout import MatchResult
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.trend import Trend, TrendState
from actorlearner.transport.messages import FrozenPolicy, Opponents

TEST_WINDOW = 200  # the tests against each fixed opponent that its rates are of
_MOST_RATED = 32  # results of each batch, since rating one costs as much as a move of a quick game
_MEMORY = 50  # matches, about, that say how hard an opponent is
_LEAST_WEIGHT = 0.02  # so that a beaten opponent is still met, and found out if it has become hard again
# With these the ratings are on Elo's scale, where a lead of 400 stands for odds of ten to one.
_BETA = 400 / math.log(10) / math.sqrt(2)
_SIGMA = 25.0


class LeagueState(TypedDict):
    rating: float
    # The weights of each past self's policies, and its rating, points, matches and version.
    past: dict[str, tuple[dict[str, torch.Tensor], float | None, float, int, int]]
    fixed: dict[str, tuple[float, int]]  # points and matches
    tests: dict[str, list[int]]
    trend: TrendState | None


@dataclass
class Opponent:
    # By name, each policy's "weights" and, for another run's, its "blueprint". None for a function or random play.
    policies: Mapping[str, FrozenPolicy] | None
    rating: float | None = None  # of a past self: the learner's at that time
    points: float = 0.5  # the learner's recent mean against it, with a draw as a half
    matches: int = 0
    version: int = 0  # of a past self: the batches that it had learned from

    @property
    def weight(self) -> float:
        """Favours those that the learner does not beat yet (prioritised fictitious self-play, Vinyals et al. 2019)."""
        return (1 - self.points) ** 2 + _LEAST_WEIGHT


class League:
    def __init__(self, config: GameConfig, fixed: Mapping[str, Any], saved: LeagueState | None = None) -> None:
        """`fixed` has the `policies` of each fixed opponent. `saved` is from `state_dict`."""
        saved = saved or LeagueState(rating=0.0, past={}, fixed={}, tests={}, trend=None)
        self.rating = saved["rating"]
        self.fixed = {name: Opponent(each, None, *saved["fixed"].get(name, ())) for name, each in fixed.items()}
        self.past = {
            name: Opponent({policy: {"weights": block.numpy()} for policy, block in past[0].items()}, *past[1:])
            for name, past in saved["past"].items()
            if config.self_play
        }
        self.tests = {name: deque(saved["tests"].get(name, ()), TEST_WINDOW) for name in fixed}
        self.trend = Trend.rebuild(saved["trend"], 0)  # of the tests' outcomes
        self._config = config
        if config.self_play:
            from openskill.models import PlackettLuce

            self._model = PlackettLuce(beta=_BETA, tau=0.0)
        self._trim()

    def add(self, name: str, policies: Mapping[str, FrozenPolicy], version: int = 0) -> None:
        """Takes in the learner as it is now."""
        self.past[name] = Opponent(policies, self.rating, version=version)
        self._trim()

    def record(self, results: Sequence[MatchResult], env_steps: int = 0) -> None:
        tests = np.array([outcome for _, outcome, is_test in results if is_test], float)
        self.trend.add(np.zeros(len(tests)), tests, env_steps)
        rated = []
        for name, outcome, is_test in results:
            opponent = self.past.get(name) or self.fixed.get(name)
            if is_test and name in self.tests:
                self.tests[name].append(outcome)
            elif opponent:
                opponent.matches += 1
                opponent.points += ((outcome + 1) / 2 - opponent.points) / min(opponent.matches + 1, _MEMORY)
                rated += [] if opponent.rating is None else [(opponent.rating, outcome)]
        for rating, outcome in rated[:: len(rated) // _MOST_RATED + 1]:
            # A past self does not change, so its rating stays. The learner does, so its own never grows certain.
            teams = [[self._model.rating(each, _SIGMA)] for each in (self.rating, rating)]
            self.rating = self._model.rate(teams, ranks=[1 - outcome, 1])[0][0].mu

    def opponents(self) -> Opponents:
        """Tells actors each opponent's chance of a match. In the other matches the learner plays itself."""
        trained_against = self.past | (self.fixed if self._config.opponents else {})
        fraction = self._config.league_share if self._config.self_play else 1.0
        total = sum(opponent.weight for opponent in trained_against.values())
        return {
            name: {
                "chance": fraction * each.weight / total if name in trained_against else 0.0,
                "policies": each.policies,
            }
            for name, each in (self.fixed | self.past).items()
        }

    def score(self) -> Estimate:
        """Returns what the best policy is chosen by: the rating, plus 5 for each percent of the points in tests."""
        points = [(sum(outcomes) / len(outcomes) + 1) / 2 for outcomes in self.tests.values() if outcomes]
        tests = sum(map(len, self.tests.values()))
        error = math.hypot(_SIGMA * self._config.self_play, 250 / math.sqrt(max(1, tests)))  # of an even match
        return Estimate(self.rating + 500 * sum(points) / max(1, len(points)), error)

    def figures(self) -> dict[str, float]:
        figures = {"league/rating": self.rating, "league/size": len(self.past)} if self._config.self_play else {}
        for name, outcomes in self.tests.items():
            for kind, outcome in (("win", 1), ("draw", 0), ("loss", -1)) if outcomes else ():
                figures[f"league/{kind}_rate/{name}"] = outcomes.count(outcome) / len(outcomes)
        return figures

    def state_dict(self) -> LeagueState:
        past = {}
        for name, each in self.past.items():
            blocks = {policy: torch.from_numpy(part["weights"]) for policy, part in (each.policies or {}).items()}
            past[name] = (blocks, each.rating, each.points, each.matches, each.version)
        return {
            "rating": self.rating,
            "past": past,
            "fixed": {name: (each.points, each.matches) for name, each in self.fixed.items()},
            "tests": {name: list(outcomes) for name, outcomes in self.tests.items()},
            "trend": self.trend.state(),
        }

    def _trim(self) -> None:
        """Drops the easiest past selves, but never the newest."""
        while len(self.past) > self._config.league_size:
            del self.past[max(list(self.past)[:-1], key=lambda name: self.past[name].points)]
