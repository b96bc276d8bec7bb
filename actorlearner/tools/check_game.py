"""Plays a game at random, through the code that actors use."""

import statistics
import time
from collections.abc import Callable

from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup, policies_for, sides_of
from actorlearner.actor.games.teams import PolicyTeam, RandomPolicies
from actorlearner.config import imports
from actorlearner.config.schema import EnvConfig, GameConfig, PolicyConfig
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.runs.console import number
from actorlearner.tools.check import describe_inputs

_SECONDS = 2.0


def check_game(env: EnvConfig, config: GameConfig, size: int, say: Callable[[str], None], policy: PolicyConfig) -> int:
    """Says what it finds. Every problem in a game ends the trial, and is raised."""
    with exit_as_failure(imports.name_of(env.env)), opened_games(env, config.tuple_agents, size) as games:
        games[0].reset(0)
        policy_spaces = policies_for(games[0], config, env.max_entities)
        say(f"a game in which agents move {'in turn' if games[0].takes_turns else 'at once'}")
        for name, spaces in policy_spaces.items():
            say("\n  ".join([f"policy {name} plays {spaces.role}: {spaces}", *describe_inputs(spaces, policy)]))
        say(f"sides, against an opponent: {', '.join(sides_of(games[0].agents()))}")
        for game in games:
            game.with_state = config.central_critic
        width = size * max(spaces.seats for spaces in policy_spaces.values())
        team = PolicyTeam.of(RandomPolicies(policy_spaces), width, 0, config.policy_map)
        played: list[Match] = []
        arena = Arena(games, lambda env: Match(team), played.append)
        arena.start(0)
        moves, start = 0, time.monotonic()
        while time.monotonic() - start < _SECONDS or not moves:
            moves += sum(len(match.movers) for match in arena.matches.values())
            arena.step()
        lineup, totals = Lineup(policy_spaces, config.policy_map), dict[str, list[float]]()
        for agent in (agent for match in played for agent in match.ended):
            totals.setdefault(lineup.policy_of(agent.name, games[agent.env]), []).append(agent.total)
    spent = arena.env_seconds
    say(f"speed: {moves / spent:,.0f} moves/s with {size} envs, {1e6 * spent / moves:,.1f} microseconds each")
    for name, returns in totals.items():
        say(f"random play: mean return {number(statistics.fmean(returns))} for {name} over {len(played):,} episodes")
    if not played:
        say(f"note: no episode ended in {moves // size:,} moves of each env. Returns are reported only as agents end.")
    return 0
