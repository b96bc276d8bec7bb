"""Draws an actor's opponents, by the chances that the learner's league sets."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, count
from pathlib import PurePath
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np

from actorlearner.actor.acting import Policies
from actorlearner.actor.games.arena import Match
from actorlearner.actor.games.players import RandomPolicies, ScriptPlayer, Team
from actorlearner.config import imports
from actorlearner.config.schema import Config, GameConfig
from actorlearner.data.rollout import POLICY, MatchResult
from actorlearner.envs.scripts import RANDOM
from actorlearner.transport.messages import FrozenPolicy, Opponent, Opponents

_TEST_FRACTION = 1 / 16  # of the matches, which only measure the policy


@runtime_checkable
class OpponentMaker(Policies, Protocol):
    """Holds the policies that learn, and builds others that run in the same place."""

    def greedy(self) -> Policies:
        """Returns the same policies, as they take their best actions."""

    def frozen(self, described: Mapping[str, FrozenPolicy]) -> Policies:
        """Builds the policies of a past self or of another run."""


def fixed_opponents(config: GameConfig) -> dict[str, object]:
    """Returns the opponents that the policy is measured against, by the names that figures give them."""
    named: dict[str, object] = {}
    for reference in config.opponents or (RANDOM,):
        name = name_of(reference)
        named[next(each for n in count(1) if (each := name if n == 1 else f"{name}-{n}") not in named)] = reference
    return named


def name_of(reference: object) -> str:
    if is_saved_policy(reference):
        return PurePath(reference).name.removesuffix(".pt")
    return imports.short_name(reference).rpartition(".")[2]


def is_saved_policy(reference: object) -> TypeGuard[str]:
    """Says whether an opponent is a run folder or a checkpoint, and not `random` or a function."""
    return imports.is_plain_name(reference) and reference != RANDOM


def team_for(reference: object, frozen: Policies | None, ours: Policies, width: int, seed: int) -> Team:
    """Returns the team of an opponent: its `frozen` policies if it has any, or else random play or its function."""
    if frozen is None and reference != RANDOM:
        return Team({POLICY: ScriptPlayer(reference)})
    return Team.of(frozen or RandomPolicies(ours.spaces), width, seed)


class Matchmaker:
    """Gives each new match an opponent or none, and moves the learner on by one seat against each opponent.

    A few matches are tests. In those the policy takes its best actions against a fixed opponent, and does not learn.
    """

    def __init__(self, config: Config, policies: OpponentMaker, learners: Team, seed: int) -> None:
        self.results: list[MatchResult] = []  # the caller takes them
        self._policies = policies
        self._learners = learners
        self._envs = envs = config.actor.envs_per_actor
        self._width = envs * sum(spaces.seats for spaces in policies.spaces.values())  # one policy may play them all
        self._rng = np.random.default_rng([seed, 2])
        self._fixed = fixed_opponents(config.game)
        self._greedy = Team.of(policies.greedy(), self._width, seed, config.game.policy_map)
        self._test_envs = -(-envs // 8)  # few, so that endless tests could not take over all envs
        self._teams: dict[str, Team] = {}
        self._seats: dict[tuple[str, bool], int] = {}
        self._names: Sequence[str] = ()
        self._thresholds = list[float]()

    def update(self, opponents: Opponents) -> None:
        """Takes the league as it is now. One that has left it still finishes its matches."""
        self._teams = {name: self._teams.get(name) or self._team(name, each) for name, each in opponents.items()}
        self._seats = {key: seat for key, seat in self._seats.items() if key[0] in opponents}
        self._names = list(opponents)
        self._thresholds = list(accumulate(described["chance"] for described in opponents.values()))
        for team in (self._greedy, *self._teams.values()):
            team.begin()

    def next_match(self, env: int) -> Match:
        is_test = env < self._test_envs and self._rng.random() < _TEST_FRACTION * self._envs / self._test_envs
        if is_test:
            name = list(self._fixed)[self._rng.integers(len(self._fixed))]
        elif (drawn := bisect(self._thresholds, self._rng.random())) < len(self._names):
            name = self._names[drawn]
        else:
            return Match(self._learners)
        key = name, is_test
        self._seats[key] = self._seats[key] + 1 if key in self._seats else int(self._rng.integers(2**16))
        return Match(self._greedy if is_test else self._learners, self._teams[name], name, self._seats[key])

    def record(self, match: Match) -> None:
        if match.opponent:
            self.results.append(MatchResult(match.opponent, match.outcome(), match.home is self._greedy))

    def _team(self, name: str, described: Opponent) -> Team:
        frozen = self._policies.frozen(described["policies"]) if described["policies"] else None
        return team_for(self._fixed.get(name), frozen, self._policies, self._width, int(self._rng.integers(2**30)))
