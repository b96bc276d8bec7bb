"""Plays an env or a game at random, through the code that actors use."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
from gymnasium.spaces import Box

from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup, policies_for, sides_of
from actorlearner.actor.games.players import RandomPolicies, Team
from actorlearner.config import imports
from actorlearner.config.schema import EnvConfig, GameConfig, PolicyConfig
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.description import walk
from actorlearner.envs import normalising, sharing
from actorlearner.envs.adapters.plain import PlainAdapter
from actorlearner.envs.backends import left_out_notice, maker_for, open_batch, overwriting_problem, sharing_problem
from actorlearner.envs.batch import EnvBatch, Observations
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.envs.tensor.interfaces import on_host, privileged_keys
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.frontend import Frontend, explain
from actorlearner.runs.console import number

_SECONDS = 2.0
_REPEATED_STEPS = 20


def check(
    config: EnvConfig, size: int, say: Callable[[str], None], policy: PolicyConfig, chooses_critic_keys: bool = True
) -> int:
    """Says what it finds, and returns the number of problems. One that ends the trial is raised."""
    config, is_tensor = on_host(config), config.env_backend == "tensor"
    with _opened(config, size) as envs:
        obs = envs.reset(0)
        spaces, rng = envs.spaces, np.random.default_rng(0)
        mode = envs.adapter.description.autoreset_mode.name
        kind = "plain envs in a loop" if isinstance(envs.adapter, PlainAdapter) else f"a vector env in {mode} mode"
        if is_tensor:
            kind = "a tensor env, whose steps are copied to the host for this check"
        if chooses_critic_keys:
            policy = replace(policy, critic_only=privileged_keys(spaces, is_tensor))
        say("\n".join([str(spaces), *describe_inputs(spaces, policy), f"back end: {kind}"]))
        trace, returns, steps, spent = [sharing.as_bytes(obs)], [], 0, 0.0
        notes: dict[str, None] = dict.fromkeys(filter(None, [left_out_notice(envs)]))
        start = time.monotonic()
        while time.monotonic() - start < _SECONDS or len(trace) < 2:
            actions, before = envs.random_actions(obs, rng), time.perf_counter()
            envs.send(actions)
            step = envs.recv()
            spent, steps, obs = spent + time.perf_counter() - before, steps + int(step.valid.sum()), step.obs
            returns += [score for score in envs.episodes.get("return", ()) if np.isfinite(score)]
            notes |= dict.fromkeys(_out_of_bounds(spaces, obs))
            if len(trace) <= _REPEATED_STEPS:
                trace.append(sharing.as_bytes(obs, step))
        problems = list({fault.partition(": ")[2]: fault for fault in envs.faults}.values())
        problems += normalising.problems(envs.adapter, maker_for(config).name)
        problems += filter(None, [overwriting_problem(config, envs)])
    say(f"speed: {steps / spent:,.0f} steps/s with {size} envs, {1e6 * spent / max(steps, 1):,.1f} microseconds each")
    if returns:
        say(f"random play: mean return {number(float(np.mean(returns)))} over {len(returns):,} episodes")
    else:
        notes[
            f"no episode ended in {steps // size:,} steps of each env. Returns are reported only as episodes end."
        ] = None
    with _opened(config, size) as envs:
        repeats = list(islice(sharing.play(envs, 0), len(trace))) == trace
    if not repeats:
        notes["the same seed and actions gave other steps, so runs will not be reproducible."] = None
    problems += filter(None, [sharing_problem(config, size)])
    for line in [*(f"note: {note}" for note in notes), *(f"problem: {problem}" for problem in problems)]:
        say(line)
    return len(problems)


def describe_inputs(spaces: Spaces, policy: PolicyConfig) -> Iterator[str]:
    """Yields a line for each part of an observation, which says what the policy makes of it."""
    blueprint = Blueprint(policy, spaces)
    yield from explain(Frontend(blueprint.input_specs(), policy, None), blueprint)
    for name in spaces.left_out:
        yield f"note: {name} is text, and is left out of what the policy sees."


@contextmanager
def _opened(config: EnvConfig, size: int) -> Iterator[EnvBatch]:
    with exit_as_failure(maker_for(config).name), closing(open_batch(config, size, 0, {}, config.env_workers)) as envs:
        yield envs


def _out_of_bounds(spaces: Spaces, obs: Observations) -> Iterator[str]:
    parts = dict(walk(spaces.observation_space))
    for leaf in spaces.leaves:
        box = parts[leaf.path]
        if isinstance(box, Box) and ((obs[leaf.key] < box.low) | (obs[leaf.key] > box.high)).any():
            yield f"{leaf.name} has values outside the bounds of its space. Training does not clip them."


def check_game(env: EnvConfig, config: GameConfig, size: int, say: Callable[[str], None], policy: PolicyConfig) -> int:
    """Says what it finds. Every problem in a game ends the trial, and is raised."""
    with exit_as_failure(imports.name_of(env.env)), opened_games(env, config.tuple_agents, size) as games:
        games[0].reset(0)
        policy_spaces = policies_for(games[0], config, env)
        say(f"a game in which agents move {'in turn' if games[0].takes_turns else 'at once'}")
        for name, spaces in policy_spaces.items():
            say("\n  ".join([f"policy {name} plays {spaces.role}: {spaces}", *describe_inputs(spaces, policy)]))
        say(f"sides, against an opponent: {', '.join(sides_of(games[0].agents()))}")
        for game in games:
            game.with_state = config.central_critic
        width = size * max(spaces.seats for spaces in policy_spaces.values())
        team = Team.of(RandomPolicies(policy_spaces), width, 0, config.policy_map)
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
