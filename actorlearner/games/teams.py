"""A team has a player for any agent of a game."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from actorlearner.acting import Acting, Arrays
from actorlearner.games.adapters import Game
from actorlearner.games.lineup import Lineup
from actorlearner.games.players import Player, PolicyPlayer, ScriptPlayer
from actorlearner.rollout import Rollout
from actorlearner.spaces import Spaces
from actorlearner.spaces.observations import MASK


class PolicySet(Protocol):
    """Holds policies by name."""

    spaces: dict[str, Spaces]

    def acting(self, policy: str, slots: np.ndarray, seed: int) -> Acting: ...


class Team(Protocol):
    def player_for(self, agent: Hashable, game: Game) -> Player: ...

    def begin(self) -> None:
        """Takes up new weights, and forgets what was kept of earlier moves."""


class PolicyTeam:
    def __init__(self, players: Mapping[str, PolicyPlayer], lineup: Lineup) -> None:
        self._players = players
        self._lineup = lineup
        self.begin()

    @classmethod
    def of(cls, policies: PolicySet, width: int, seed: int, policy_map: Sequence[str] = ()) -> Team:
        """Returns a team whose moves are not written down. Each policy gets `width` slots."""
        players = {}
        for number, (name, spaces) in enumerate(policies.spaces.items()):
            players[name] = PolicyPlayer(spaces, policies.acting(name, np.arange(width), seed + number), width)
        return cls(players, Lineup(policies.spaces, policy_map))

    def player_for(self, agent: Hashable, game: Game) -> Player:
        return self._players[self._lineup.policy_of(agent, game)]

    def begin(self) -> None:
        for player in self._players.values():
            player.acting.begin()


class ScriptTeam:
    def __init__(self, reference: Any) -> None:
        self._player = ScriptPlayer(reference)

    def player_for(self, agent: Hashable, game: Game) -> Player:
        return self._player

    def begin(self) -> None:
        pass


class RandomPolicies:
    def __init__(self, spaces: Mapping[str, Spaces]) -> None:
        self.spaces = dict(spaces)

    def acting(self, policy: str, slots: np.ndarray, seed: int) -> Acting:
        return RandomActing(self.spaces[policy], len(slots), seed)


class RandomActing:
    """Draws uniformly from the legal actions."""

    def __init__(self, spaces: Spaces, size: int, seed: int) -> None:
        self._actions = spaces.actions
        self._size = size
        self._rng = np.random.default_rng(seed)

    def begin(self) -> None:
        pass

    def prepare(self, raw: Mapping[str, np.ndarray], first: np.ndarray, slots: np.ndarray | None = None) -> Arrays:
        return dict(raw)

    def prepare_final(self, raw: Mapping[str, np.ndarray], slots: np.ndarray) -> Arrays:
        return dict(raw)

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        self._rows = self._size if slots is None else len(slots)
        self._drawn = self._actions.random(self._rows, observations.get(MASK), self._rng)

    def result(self) -> Arrays:
        return self._drawn

    def log_probs(self) -> np.ndarray:
        return np.zeros(self._rows, np.float32)

    def state(self) -> np.ndarray:
        return np.zeros((self._size, 0), np.float32)

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = 0
