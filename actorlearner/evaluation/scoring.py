"""Plays an exact number of episodes."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from actorlearner import processes
from actorlearner.collector import ActorIdentity, Collector
from actorlearner.config.schema import Config, EvalConfig, RunConfig
from actorlearner.envs.backends import sharing_problem
from actorlearner.errors import UsageError
from actorlearner.evaluation.entities import with_room
from actorlearner.evaluation.matches import Contest, play
from actorlearner.evaluation.score import Score
from actorlearner.inference.local import collector_for
from actorlearner.policy.policy import Policy
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.episodes import SUCCESS
from actorlearner.tensor.host import on_host

log = logging.getLogger(__name__)
# No actor has these incarnations, so their seeds are not those that the policy was trained on.
TEST, PERIODIC, PLAY_OFF = 2**31, 2**31 + 1, 2**31 + 2
ENDLESS_STEPS = 1000


class Episode(NamedTuple):
    slot: int
    total: float
    length: int
    capped: bool
    success: float  # NaN if the env did not say


@dataclass
class _Steps:
    most: float
    taken: int = 0

    def allow(self, more: int) -> bool:
        return self.taken + more <= self.most


def evaluate(
    policy: Policy | Contest,
    config: Config,
    seeds: int = TEST,
    on_progress: Callable[[], None] = lambda: None,
    watch: Callable[[], bool] | None = None,
    most_steps: int | None = None,
) -> Score:
    """Plays what `config.evaluation` asks for. `watch` is called before each step, and False ends it all.

    With `most_steps` the envs take no more than so many in all, and the score may have fewer episodes.
    """

    def attempt(player: Policy | Contest, config: Config) -> Score:
        if isinstance(player, Contest):
            return play(player, config, seeds, on_progress, watch, most_steps)
        return _score(player, config, seeds, on_progress, watch, _Steps(most_steps or math.inf))

    return replace(with_room(attempt, policy, config), conditions=conditions_of(config, seeds))


def _score(
    policy: Policy,
    config: Config,
    seeds: int,
    on_progress: Callable[[], None],
    watch: Callable[[], bool] | None,
    steps: _Steps,
) -> Score:
    settings, played = config.evaluation, list[Episode]()
    env = replace(on_host(config.env), terminal_on_life_loss=False, env_workers=None)
    config = replace(config, env=env)
    # A run with one env in each process has not been asked whether copies of it can share one.
    if config.actor.envs_per_actor == 1 and sharing_problem(env, min(settings.eval_envs, settings.eval_episodes)):
        settings = replace(settings, eval_envs=1)
    # Not every back end can reset one env, so after an episode has been capped the rest are played on new envs.
    for attempt in count():
        left = settings.eval_episodes - len(played)
        layout = {"envs_per_actor": min(settings.eval_envs, left), "rollout_length": 1 if watch else 16}
        config = replace(config, actor=replace(config.actor, double_buffer=False, **layout))  # type: ignore[arg-type]
        identity = ActorIdentity(device=str(policy.device), start_version=attempt, incarnation=seeds, evaluates=True)
        processes.seed_globals(identity.first_seed(config))
        with closing(
            collector_for(policy.eval(), config, identity, on_progress, not settings.eval_stochastic)
        ) as collector:
            if difference := collector.spaces.differs_from(policy.spaces):
                raise UsageError(f"the env has {difference}, which the policy was trained on.")
            new = sorted(_play(collector, config, left, watch, steps), key=lambda episode: episode.slot)
        played += new
        if len(new) == left or not any(episode.capped for episode in new) or not steps.allow(settings.eval_envs):
            break
    kept = [episode for episode in played if math.isfinite(episode.total)]
    if len(kept) < len(played):
        log.warning(f"{len(played) - len(kept)} of {len(played)} episodes have no finite return, and are left out")
    score = Score([each.total for each in kept], [each.length for each in kept], sum(each.capped for each in kept))
    score.steps = steps.taken
    if not np.isnan(successes := [each.success for each in kept]).all():
        score.success_rate = float(np.nan_to_num(successes).mean())
    return score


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


def capped_if_endless(
    policy: Policy | Contest, config: Config, on_progress: Callable[[], None] = lambda: None
) -> Config:
    """Returns what `capped` does, unless a trial episode shows that the env's episodes are merely long."""
    if (short := capped(config)) is config or evaluate(
        policy, asking(config, eval_episodes=1), TEST, on_progress
    ).capped:
        return short
    return config


def _play(
    collector: Collector, config: Config, episodes: int, watch: Callable[[], bool] | None, steps: _Steps
) -> Iterator[Episode]:
    """Yields the first few episodes of each env, since the first to end overall would favour short episodes."""
    envs, cap = config.actor.envs_per_actor, config.evaluation.eval_max_episode_steps
    owed = np.bincount(np.arange(episodes) % envs)
    totals, lengths, told = np.zeros(envs), np.zeros(envs, int), time.monotonic()
    while owed.any() and steps.allow(envs) and (watch is None or watch()):
        rollout = collector.collect(0, lambda so_far: not steps.allow((so_far + 1) * envs))
        steps.taken += rollout.valid.size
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
                yield Episode(slot, total, int(lengths[slot]), not ended[slot], successes.get((t, slot), math.nan))
                owed[slot] = owed[slot] - 1 if ended[slot] else 0
                totals[slot] = lengths[slot] = 0
        if not watch and owed.any() and time.monotonic() - told > 30:
            told, longest = time.monotonic(), lengths[owed > 0].max()
            log.info(f"waiting for {owed.sum()} episodes to end; the longest is at step {longest:,} of {cap:,}")
