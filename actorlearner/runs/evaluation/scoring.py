"""Plays an exact number of episodes, of an env with one agent or of a game."""

import logging
import re
import statistics
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from actorlearner import processes
from actorlearner.actor.collector import Collector
from actorlearner.actor.games.arena import Arena, Match, opened_games
from actorlearner.actor.games.lineup import Lineup
from actorlearner.actor.games.opponents import team_for
from actorlearner.actor.games.players import Team
from actorlearner.actor.inference.local import PolicyGroup, collector_for
from actorlearner.config.scenarios import Scenario, Scenarios
from actorlearner.config.schema import Config, EvalConfig, RunConfig
from actorlearner.data.spaces import is_game
from actorlearner.envs.adapters.infos import numbers_in
from actorlearner.envs.backends import alone, sharing_problem
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.games import Game, Status
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.tensor.interfaces import on_host
from actorlearner.errors import RunFailed, UsageError
from actorlearner.policy import resizing
from actorlearner.policy.policy import Policy
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.evaluation.score import Episode, Score, Tally

log = logging.getLogger(__name__)
# No actor has these incarnations, so their seeds are not those that the policy was trained on.
TEST = 2**31
PERIODIC = 2**31 + 1
PLAY_OFF = 2**31 + 2
WITHIN_LIMITS = 2**31 + 3  # and one more for each round
ENDLESS_STEPS = 1000
NO_SCENARIOS_IN_GAMES = "scenarios are for an env with one agent. Score a game on a number of episodes."
# An env in a worker process sends its fault as text.
_TOO_MANY = re.compile(r"has (\d+) \w+, but --max-(entities|edges) is")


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

    def with_room(self, room: Mapping[str, object]) -> "Contest":
        def padded(policies: Mapping[str, Policy]) -> dict[str, Policy]:
            return {name: resizing.with_room(policy, room) for name, policy in policies.items()}

        against = self.against and replace(self.against, policies=padded(self.against.policies or {}))
        return Contest(padded(self.policies), against)


def evaluate(
    contest: Contest,
    config: Config,
    seeds: int = TEST,
    on_progress: Callable[[], None] = lambda: None,
    watch: Callable[[], bool] | None = None,
    most_steps: int | None = None,
) -> Score:
    """Plays what `config.evaluation` asks for. `watch` is called for each frame, and False ends it all.

    With `most_steps` the envs take no more than so many in all, and the score may have fewer episodes.
    If a sequence is longer than training had room for, it starts again with twice the room that was missed. The seeds
    are the same each time, so the score is what it would have been with enough room from the start.
    """
    if contest.is_game and any(config.evaluation.eval_scenarios):
        raise UsageError(NO_SCENARIOS_IN_GAMES)
    play = _play_matches if contest.is_game else _play_alone
    conditions = conditions_of(config, seeds)
    while True:
        for policy in contest.policies.values():
            policy.eval()
        tally = Tally(len(config.evaluation.eval_scenarios) or config.evaluation.eval_episodes, watch, most_steps)
        try:
            play(contest, config, seeds, on_progress, tally)
            against = contest.against.name if contest.against else None
            return replace(tally.score(), against=against, conditions=conditions)
        except RunFailed as fault:
            if not (found := _TOO_MANY.search(str(fault))):
                raise
        room: dict[str, Any] = {f"max_{found[2]}": 2 * int(found[1])}
        config = replace(config, env=replace(config.env, **room))
        contest = contest.with_room(room)


def conditions_of(config: Config, seeds: int) -> Conditions:
    return Conditions.of_evaluation(config, ActorIdentity(incarnation=seeds).first_seed(config))


def scenarios_of(config: Config, seeds: int) -> list[Scenario]:
    return config.evaluation.eval_scenarios.each(ActorIdentity(incarnation=seeds).first_seed(config))


def asking(config: Config, **settings: Any) -> Config:
    """Returns the config with other settings of evaluation."""
    return replace(config, evaluation=replace(config.evaluation, **settings))


def on_common_episodes(config: Config) -> Config:
    """Returns the config without the run's own seed, so that runs of all seeds meet the same episodes."""
    return replace(config, run=replace(config.run, seed=RunConfig.seed))


def capped(config: Config) -> Config:
    """Returns the config for an env that may be endless, with ENDLESS_STEPS in place of the default cap."""
    is_default = config.evaluation.eval_max_episode_steps == EvalConfig.eval_max_episode_steps
    return asking(config, eval_max_episode_steps=ENDLESS_STEPS) if is_default else config


def capped_if_endless(contest: Contest, config: Config, on_progress: Callable[[], None] = lambda: None) -> Config:
    """Returns what `capped` does, unless a trial episode shows that the env's episodes are merely long."""
    if (short := capped(config)) is config:
        return config
    return (
        short
        if evaluate(contest, asking(config, eval_episodes=1, eval_scenarios=Scenarios()), TEST, on_progress).capped
        else config
    )


def _play_alone(contest: Contest, config: Config, seeds: int, on_progress: Callable[[], None], tally: Tally) -> None:
    """Fills the tally from an env with one agent."""
    (policy,) = contest.policies.values()
    env = replace(on_host(config.env), terminal_on_life_loss=False, env_workers=None)
    scenarios = scenarios_of(config, seeds)
    env, envs = (alone(env), 1) if scenarios else (env, config.evaluation.eval_envs)
    # A run with one env in each process has not been asked whether copies of it can share one.
    if config.actor.envs_per_actor == 1 and sharing_problem(env, min(envs, tally.wanted), config.actor.actor_timeout):
        envs = 1
    # Not every back end can reset one env, so after an episode has been capped the rest are played on new envs.
    attempt = 0
    while True:
        length = 1 if tally.watch else 16
        actor = replace(config.actor, double_buffer=False, envs_per_actor=min(envs, tally.left), rollout_length=length)
        config = replace(config, env=env, actor=actor)
        identity = ActorIdentity(device=str(policy.device), start_version=attempt, incarnation=seeds, evaluates=True)
        processes.seed_globals(identity.first_seed(config))
        before = len(tally.episodes)
        deterministic = not config.evaluation.eval_stochastic
        with closing(collector_for(policy, config, identity, on_progress, deterministic)) as collector:
            if collector.spaces.differs_from(policy.spaces) and resizing.suits(policy, collector.spaces):
                policy = resizing.for_spaces(policy, collector.spaces)
                continue
            if difference := collector.spaces.differs_from(policy.spaces):
                raise UsageError(f"the env has {difference}, which the policy was trained on.")
            for place, scenario in enumerate(scenarios):
                processes.seed_globals(scenario.seed)
                collector.restart(scenario)
                _collect(collector, config, place, tally, 1)
            if scenarios:
                return
            _collect(collector, config, attempt, tally, tally.left)
        if not (tally.left and any(episode.capped for episode in tally.episodes[before:]) and tally.allows(envs)):
            break
        attempt += 1


def _collect(collector: Collector, config: Config, attempt: int, tally: Tally, count: int) -> None:
    """Takes `count` episodes: the first few of each env, since the first to end overall would favour short ones."""
    envs = collector.envs
    assert isinstance(envs, EnvBatch)
    cap = config.evaluation.eval_max_episode_steps
    owed = np.bincount(np.arange(count) % envs.size)
    totals = np.zeros(envs.size)
    lengths = np.zeros(envs.size, int)

    def is_enough(so_far: int) -> bool:
        return lengths[owed > 0].max() + so_far >= cap or not tally.allows((so_far + 1) * envs.size)

    while owed.any() and tally.allows(envs.size) and tally.goes_on():
        rollout = collector.collect(0, is_enough)
        tally.steps += rollout.valid.size
        for fault in rollout.faults:
            log.warning(fault)
        table = {name: column.tolist() for name, column in rollout.episodes.items()}
        rows = [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
        ends = {(row["step"], row["slot"]): row for row in rows}
        for t, ended in enumerate(rollout.terminated | rollout.truncated):
            totals += rollout.reward[t]
            lengths += rollout.valid[t]
            for slot in np.flatnonzero((ended | (lengths >= cap)) & (owed > 0)).tolist():
                row = ends[t, slot] if ended[slot] else {"return": totals[slot], **envs.info_so_far(slot)}
                info = {name: value for name, value in row.items() if name.startswith("info/")}
                episode = Episode((attempt, slot), float(row["return"]), int(lengths[slot]), not ended[slot], info)
                tally.episodes.append(episode)
                owed[slot] = owed[slot] - 1 if ended[slot] else 0
                totals[slot] = lengths[slot] = 0


def _play_matches(contest: Contest, config: Config, seeds: int, on_progress: Callable[[], None], tally: Tally) -> None:
    """Fills the tally. Matches are cut off so that all agents together make no more moves than it allows.

    An opponent samples its actions, since two policies that take their best would play one match over and over.
    """
    settings = config.evaluation
    against = contest.against
    envs = min(settings.eval_envs, tally.wanted)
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
        teams = [Team.of(ours, width, seed, config.game.policy_map)]
        if against:
            frozen = PolicyGroup(against.policies, config) if against.policies else None
            teams.append(team_for(against.reference, frozen, ours, width, seed + 1))
        # Each env has its own episodes, since the first to end overall would favour short episodes.
        owed = [iter(range(env, tally.wanted, envs)) for env in range(envs)]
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
        info=numbers_in(match.last_info, "info/"),
        by_policy=[(lineup.policy_of(agent.name, game), agent.total) for agent in ours],
        outcome=(match.side, match.outcome()) if match.away else None,
    )
