"""Plays an exact number of episodes."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from actorlearner import processes
from actorlearner.actor.collector import Collector
from actorlearner.actor.inference.local import collector_for
from actorlearner.config.schema import Config, EvalConfig, RunConfig
from actorlearner.envs.backends import sharing_problem
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.tensor.host import on_host
from actorlearner.errors import RunFailed, UsageError
from actorlearner.learner.episodes import SUCCESS
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.evaluation.matches import Contest, play_matches
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.evaluation.tally import Episode, Tally

log = logging.getLogger(__name__)
# No actor has these incarnations, so their seeds are not those that the policy was trained on.
TEST = 2**31
PERIODIC = 2**31 + 1
PLAY_OFF = 2**31 + 2
ENDLESS_STEPS = 1000
# An env in a worker process sends its fault as text.
_TOO_MANY = re.compile(r"has (\d+) entities, but --max-entities is")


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
    play = play_matches if contest.is_game else _play_alone
    conditions = conditions_of(config, seeds)
    while True:
        for policy in contest.policies.values():
            policy.eval()
        tally = Tally(config.evaluation.eval_episodes, watch, most_steps)
        try:
            play(contest, config, seeds, on_progress, tally)
            against = contest.against.name if contest.against else None
            return replace(tally.score(), against=against, conditions=conditions)
        except RunFailed as fault:
            if not (found := _TOO_MANY.search(str(fault))):
                raise
        config = replace(config, env=replace(config.env, max_entities=2 * int(found[1])))
        contest = contest.padded_to(config.env.max_entities)


def conditions_of(config: Config, seeds: int) -> Conditions:
    return Conditions.of_evaluation(config, ActorIdentity(incarnation=seeds).first_seed(config))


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
    return short if evaluate(contest, asking(config, eval_episodes=1), TEST, on_progress).capped else config


def _play_alone(contest: Contest, config: Config, seeds: int, on_progress: Callable[[], None], tally: Tally) -> None:
    """Fills the tally from an env with one agent."""
    (policy,) = contest.policies.values()
    env = replace(on_host(config.env), terminal_on_life_loss=False, env_workers=None)
    envs = config.evaluation.eval_envs
    # A run with one env in each process has not been asked whether copies of it can share one.
    if config.actor.envs_per_actor == 1 and sharing_problem(env, min(envs, tally.wanted)):
        envs = 1
    # Not every back end can reset one env, so after an episode has been capped the rest are played on new envs.
    for attempt in count():
        length = 1 if tally.watch else 16
        actor = replace(config.actor, double_buffer=False, envs_per_actor=min(envs, tally.left), rollout_length=length)
        config = replace(config, env=env, actor=actor)
        identity = ActorIdentity(device=str(policy.device), start_version=attempt, incarnation=seeds, evaluates=True)
        processes.seed_globals(identity.first_seed(config))
        before = len(tally.episodes)
        deterministic = not config.evaluation.eval_stochastic
        with closing(collector_for(policy, config, identity, on_progress, deterministic)) as collector:
            if difference := collector.spaces.differs_from(policy.spaces):
                raise UsageError(f"the env has {difference}, which the policy was trained on.")
            _collect(collector, config, attempt, tally)
        if not (tally.left and any(episode.capped for episode in tally.episodes[before:]) and tally.allows(envs)):
            break


def _collect(collector: Collector, config: Config, attempt: int, tally: Tally) -> None:
    """Takes the first few episodes of each env, since the first to end overall would favour short episodes."""
    envs = config.actor.envs_per_actor
    cap = config.evaluation.eval_max_episode_steps
    owed = np.bincount(np.arange(tally.left) % envs)
    totals = np.zeros(envs)
    lengths = np.zeros(envs, int)
    while owed.any() and tally.allows(envs) and tally.goes_on():
        rollout = collector.collect(0, lambda so_far: not tally.allows((so_far + 1) * envs))
        tally.steps += rollout.valid.size
        for fault in rollout.faults:
            log.warning(fault)
        ends = list(zip(rollout.episodes.get("step", ()), rollout.episodes.get("slot", ()), strict=True))
        exact = dict(zip(ends, rollout.episodes.get("return", ()), strict=True))  # a rollout's rewards are fp32
        successes = dict(zip(ends, rollout.episodes.get(SUCCESS, ()), strict=False))
        for t, ended in enumerate(rollout.terminated | rollout.truncated):
            totals += rollout.reward[t]
            lengths += rollout.valid[t]
            for slot in np.flatnonzero((ended | (lengths >= cap)) & (owed > 0)).tolist():
                total = float(exact.get((t, slot), totals[slot]))
                success = successes.get((t, slot), math.nan)
                tally.episodes.append(Episode((attempt, slot), total, int(lengths[slot]), not ended[slot], success))
                owed[slot] = owed[slot] - 1 if ended[slot] else 0
                totals[slot] = lengths[slot] = 0
