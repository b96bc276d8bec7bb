"""Collects rollouts from games, for the same actor loop and inline learner as plain envs have."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from actorlearner.actor.acting import LearningPolicies
from actorlearner.actor.collector import Collecting, Collector
from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup
from actorlearner.actor.games.opponents import Matchmaker, OpponentMaker
from actorlearner.actor.games.recording import RecordingPlayer
from actorlearner.actor.games.teams import PolicyTeam
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollouts
from actorlearner.data.spaces import is_game
from actorlearner.envs import calls
from actorlearner.envs.calls import EnvCall
from actorlearner.envs.identity import ActorIdentity
from actorlearner.transport.messages import Opponents


def open_collector(
    policies: LearningPolicies, config: Config, identity: ActorIdentity, on_progress: Callable[[], None]
) -> Collecting:
    """Opens the envs or the games that `policies` are to play."""
    return (GameCollector if is_game(policies.spaces) else Collector)(config, identity, policies, on_progress)


class GameCollector:
    def __init__(
        self,
        config: Config,
        identity: ActorIdentity,
        policies: LearningPolicies,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        envs = config.actor.envs_per_actor
        self.policy_spaces = dict(policies.spaces)  # the lineup refuses an agent that does not have them
        self.specs = {name: policies.rollout_spec(name, config.actor.rollout_length, envs) for name in policies.spaces}
        self._seed = identity.first_seed(config)
        self._calls_made = 0
        self._players: dict[str, RecordingPlayer] = {}
        for number, (name, spec) in enumerate(self.specs.items()):
            slots = identity.actor_id * spec.width + np.arange(spec.width)
            runner = policies.runner(name, slots, self._seed + (number << 30))
            self._players[name] = RecordingPlayer(name, policies.spaces[name], runner, spec, slots, self._seed)
        lineup = Lineup(policies.spaces, config.game.policy_map)
        self._team = PolicyTeam(self._players, lineup)
        self._matchmaker = None
        if config.game.has_opponents and isinstance(policies, OpponentMaker):
            self._matchmaker = Matchmaker(config, policies, self._team, self._seed)
        with ExitStack() as opened:
            self._games = opened.enter_context(
                opened_games(config.env, config.game.tuple_agents, envs, identity.offered(config), on_progress)
            )
            self._games[0].reset(self._seed)
            lineup.require_all(self._games[0])
            self._opened = opened.pop_all()
        for game in self._games:
            game.with_state = config.game.central_critic
        next_match = self._matchmaker.next_match if self._matchmaker else lambda env: Match(self._team)
        self._arena = Arena(self._games, next_match, self._record, on_progress)

    def close(self) -> None:
        self._opened.close()

    def call_envs(self, so_far: Sequence[EnvCall]) -> None:
        for call in so_far[self._calls_made :]:
            calls.apply_to_each(call, [game.env for game in self._games])
        self._calls_made = len(so_far)

    def set_opponents(self, opponents: Opponents) -> None:
        if self._matchmaker:
            self._matchmaker.update(opponents)

    def rollouts(self, version: int, enough: Callable[[int], bool] = lambda steps: False) -> Rollouts:
        """Plays until a column of some policy is full, or until `enough` says so of the longest."""
        players, arena = self._players.values(), self._arena
        if not arena.matches:
            arena.start(self._seed)
        start, arena.env_seconds = time.perf_counter(), 0.0
        self._team.begin()
        while not any(player.is_full for player in players):
            for player in players:
                player.clock += 1
            arena.step()
            if (longest := max(player.longest for player in players)) and enough(longest):
                break
        rollouts = Rollouts({player.name: player.finish(version) for player in players})
        # What belongs to no one policy goes with the rollout that has the most steps.
        fullest = max(rollouts.values(), key=lambda rollout: rollout.valid.sum())
        fullest.env_seconds = arena.env_seconds
        fullest.inference_seconds = max(0.0, time.perf_counter() - start - arena.env_seconds)
        if self._matchmaker:
            fullest.results, self._matchmaker.results = self._matchmaker.results, []
        return rollouts

    def _record(self, match: Match) -> None:
        if self._matchmaker:
            self._matchmaker.record(match)
        learners = [agent for agent in match.ended if isinstance(agent.player, RecordingPlayer)]
        # Its last agent's episode has gone already if that was over before an opponent's.
        if learners and (episodes := learners[-1].player.episodes):  # type: ignore[attr-defined]
            for episode in reversed(episodes):
                if episode["slot"] == match.env:
                    episode["team_return"] = sum(agent.total for agent in learners)
                    break
