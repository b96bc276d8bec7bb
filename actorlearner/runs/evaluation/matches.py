"""Plays an exact number of episodes of a game: with a run's policies in all seats, or against an opponent."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from actorlearner import processes
from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup
from actorlearner.actor.games.opponents import team_for
from actorlearner.actor.games.teams import PolicyTeam
from actorlearner.actor.inference.local import PolicyGroup
from actorlearner.config.schema import Config
from actorlearner.data.spaces import is_game
from actorlearner.envs.games.adapters import Game, Status
from actorlearner.envs.identity import ActorIdentity
from actorlearner.policy.policy import Policy
from actorlearner.runs.evaluation.tally import Episode, Tally


@dataclass(frozen=True)
class FixedOpponent:
    name: str
    reference: object
    policies: Mapping[str, Policy] | None = None  # of a run


@dataclass(frozen=True)
class Contest:
    """Says who plays: one policy or, in a game, policies in all seats or on one side at a time against an opponent."""

    policies: Mapping[str, Policy]
    against: FixedOpponent | None = None

    @property
    def is_game(self) -> bool:
        return is_game({name: policy.spaces for name, policy in self.policies.items()})

    def padded_to(self, max_entities: int) -> "Contest":
        def padded(policies: Mapping[str, Policy]) -> dict[str, Policy]:
            return {name: policy.padded_to(max_entities) for name, policy in policies.items()}

        against = self.against and replace(self.against, policies=padded(self.against.policies or {}))
        return Contest(padded(self.policies), against)


def play_matches(contest: Contest, config: Config, seeds: int, on_progress: Callable[[], None], tally: Tally) -> None:
    """Fills the tally. Matches are cut off so that all agents together make no more moves than it allows.

    An opponent samples its actions, since two policies that take their best would play one match over and over.
    """
    settings = config.evaluation
    against = contest.against
    envs = min(settings.eval_envs, settings.eval_episodes)
    identity = ActorIdentity(incarnation=seeds, evaluates=True)
    seed = identity.first_seed(config)
    processes.seed_globals(seed)
    ours = PolicyGroup(contest.policies, config, not settings.eval_stochastic)
    offered = {"env_index": identity.first_env_index(config)}
    with opened_games(config.env, config.game.tuple_agents, envs, offered, on_progress) as games:
        at_once = max(1, sum(event.status is Status.MOVES for event in games[0].reset(seed)))
        cap = settings.eval_max_episode_steps
        cap = max(1, min(cap, tally.most_steps // (tally.wanted * at_once))) if tally.most_steps else cap
        width = envs * max(len(games[0].agents()), sum(spaces.seats for spaces in ours.spaces.values()))
        teams = [PolicyTeam.of(ours, width, seed, config.game.policy_map)]
        if against:
            frozen = PolicyGroup(against.policies, config) if against.policies else None
            teams.append(team_for(against.reference, frozen, ours, width, seed + 1))
        # Each env has its own episodes, since the first to end overall would favour short episodes.
        owed = [iter(range(env, settings.eval_episodes, envs)) for env in range(envs)]
        lineup = Lineup(ours.spaces, config.game.policy_map)

        def next_match(env: int) -> Match | None:
            number = next(owed[env], None)
            return None if number is None else Match(teams[0], teams[1] if against else None, seat=number)

        def on_end(match: Match) -> None:
            tally.episodes.append(_episode(match, lineup, games[0]))
            tally.steps += sum(agent.moves for agent in match.ended)
            if tally.watch:
                tally.watch()

        arena = Arena(games, next_match, on_end, on_progress, cap)
        arena.start(seed)
        while arena.matches and tally.goes_on():
            for team in teams:
                team.begin()
            arena.step()


def _episode(match: Match, lineup: Lineup, game: Game) -> Episode:
    """Takes a match's return to be the mean over the agents that the run's policies played."""
    ours = [agent for agent in match.ended if match.is_home(agent.name)]
    return Episode(
        place=(0, match.seat),
        total=statistics.fmean([agent.total for agent in ours] or [0.0]),
        length=match.steps,
        capped=match.capped,
        success=bool(match.last_info["is_success"]) if "is_success" in match.last_info else math.nan,
        by_policy=[(lineup.policy_of(agent.name, game), agent.total) for agent in ours],
        outcome=(match.side, match.outcome()) if match.away else None,
    )
