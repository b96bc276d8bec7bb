"""Plays an exact number of episodes of a game: with a run's policies in all seats, or against an opponent."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from actorlearner import processes
from actorlearner.collector import ActorIdentity
from actorlearner.config.schema import Config
from actorlearner.evaluation.score import Score
from actorlearner.games.adapters import Game, Status
from actorlearner.games.arena import Arena, Match, opened_games
from actorlearner.games.lineup import Lineup
from actorlearner.games.opponents import team_for
from actorlearner.games.teams import PolicyTeam
from actorlearner.inference.local import PolicyGroup
from actorlearner.policy.policy import Policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FixedOpponent:
    name: str
    reference: Any
    policies: Mapping[str, Policy] | None = None  # of a run


@dataclass(frozen=True)
class Contest:
    """Says who plays a game: policies in all seats, or on one side at a time against an opponent."""

    policies: Mapping[str, Policy]
    against: FixedOpponent | None = None


def play(
    contest: Contest,
    config: Config,
    seeds: int,
    on_progress: Callable[[], None] = lambda: None,
    watch: Callable[[], bool] | None = None,
    most_steps: int | None = None,
) -> Score:
    """Plays what `config.evaluation` asks for. `watch` is called for each frame, and False ends it all.

    Matches are cut off so that all agents together make at most `most_steps` moves.
    An opponent samples its actions, since two policies that take their best would play one match over and over.
    """
    settings, policies, against = config.evaluation, contest.policies, contest.against
    envs = min(settings.eval_envs, settings.eval_episodes)
    identity = ActorIdentity(incarnation=seeds, evaluates=True)
    seed = identity.first_seed(config)
    processes.seed_globals(seed)
    ours = PolicyGroup({name: each.eval() for name, each in policies.items()}, config, not settings.eval_stochastic)
    offered = {"env_index": identity.first_env_index(config)}
    with opened_games(config.env, config.game.tuple_agents, envs, offered, on_progress) as games:
        at_once = max(1, sum(event.status is Status.MOVES for event in games[0].reset(seed)))
        cap = settings.eval_max_episode_steps
        cap = max(1, min(cap, most_steps // (settings.eval_episodes * at_once))) if most_steps else cap
        width = envs * max(len(games[0].agents()), sum(spaces.seats for spaces in ours.spaces.values()))
        teams = [PolicyTeam.of(ours, width, seed, config.game.policy_map)]
        if against:
            frozen = PolicyGroup(against.policies, config) if against.policies else None
            teams.append(team_for(against.reference, frozen, ours, width, seed + 1))
        # Each env has its own share, since the first to end overall would favour short episodes.
        owed = [iter(range(env, settings.eval_episodes, envs)) for env in range(envs)]
        played: list[Match] = []

        def next_match(env: int) -> Match | None:
            number = next(owed[env], None)
            return None if number is None else Match(teams[0], teams[1] if against else None, seat=number)

        def on_end(match: Match) -> None:
            played.append(match)
            if watch:
                watch()

        arena = Arena(games, next_match, on_end, on_progress, cap)
        arena.start(seed)
        told = time.monotonic()
        while arena.matches and (watch is None or watch()):
            for team in teams:
                team.begin()
            arena.step()
            if not watch and time.monotonic() - told > 30:
                told = time.monotonic()
                log.info(f"waiting for {settings.eval_episodes - len(played)} episodes to end")
        lineup = Lineup(ours.spaces, config.game.policy_map)
        return _score(sorted(played, key=lambda match: match.seat), against, lineup, games[0])


def _score(played: list[Match], against: FixedOpponent | None, lineup: Lineup, game: Game) -> Score:
    """Takes an episode's return to be the mean over the agents that the run's policies played."""
    score = Score(capped=sum(match.capped for match in played), against=against.name if against else None)
    by_policy: dict[str, list[float]] = {}
    for match in played:
        ours = [agent for agent in match.ended if match.is_home(agent.name)]
        score.returns.append(statistics.fmean([agent.total for agent in ours] or [0.0]))
        score.lengths.append(match.steps)
        score.steps += sum(agent.moves for agent in match.ended)
        for agent in ours:
            by_policy.setdefault(lineup.policy_of(agent.name, game), []).append(agent.total)
        if against:
            score.outcomes.setdefault(match.side, []).append(match.outcome())
    if len(by_policy) > 1:
        score.policy_returns = {name: statistics.fmean(totals) for name, totals in by_policy.items()}
    if any("is_success" in match.last_info for match in played):
        score.success_rate = statistics.fmean(bool(match.last_info.get("is_success")) for match in played)
    return score
