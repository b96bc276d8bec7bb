"""A team has a player for any agent of a game."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from actorlearner.actor.acting import Policies
from actorlearner.actor.games.lineup import Lineup
from actorlearner.actor.games.players import Player, PolicyPlayer, ScriptPlayer
from actorlearner.data.rollout import Array
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.games import Game
from actorlearner.policy.runner import Arrays, Carry, Choice, Runner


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
    def of(cls, policies: Policies, width: int, seed: int, policy_map: Sequence[str] = ()) -> Team:
        """Returns a team whose moves are not written down. Each policy gets `width` slots."""
        players = {}
        for number, (name, spaces) in enumerate(policies.spaces.items()):
            players[name] = PolicyPlayer(spaces, policies.runner(name, np.arange(width), seed + number), width)
        return cls(players, Lineup(policies.spaces, policy_map))

    def player_for(self, agent: Hashable, game: Game) -> Player:
        return self._players[self._lineup.policy_of(agent, game)]

    def begin(self) -> None:
        for player in self._players.values():
            player.acting.begin()


class ScriptTeam:
    def __init__(self, reference: object) -> None:
        self._player = ScriptPlayer(reference)

    def player_for(self, agent: Hashable, game: Game) -> Player:
        return self._player

    def begin(self) -> None:
        pass


class RandomPolicies:
    version = 0

    def __init__(self, spaces: Mapping[str, Spaces]) -> None:
        self.spaces = dict(spaces)

    def runner(self, policy: str, slots: np.ndarray, seed: int) -> Runner:
        return RandomRunner(self.spaces[policy].actions, seed)


class RandomRunner:
    """Draws uniformly from the legal actions."""

    def __init__(self, actions: Actions, seed: int) -> None:
        self._actions = actions
        self.reseed(seed)

    def blank(self, count: int) -> Carry:
        return Carry(np.zeros((count, 0), np.float32))

    def refresh(self) -> None:
        """Does nothing, since it has no weights."""

    def reseed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def observe(self, raw: Mapping[str, Array], carry: Carry, first: Array | None) -> tuple[Arrays, Carry]:
        return dict(raw), carry

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        return Choice(self._actions.random(len(core), obs.get(MASK), self._rng), np.zeros(len(core)), core)
