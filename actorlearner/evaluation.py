"""Scores a policy with the actor's stepping code."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from actorlearner.collector import Collector, Place
from actorlearner.config.schema import Config
from actorlearner.errors import UsageError
from actorlearner.policy.policy import Policy

log = logging.getLogger(__name__)


def evaluate(policy: Policy, config: Config, episodes: int, envs: int, deterministic: bool) -> list[float]:
    """Whole raw returns. Each env gives its first few, since the first to end overall would favour short episodes."""
    envs = min(envs, episodes)
    actor = replace(config.actor, envs_per_actor=envs, rollout_length=16, double_buffer=False)
    env = replace(config.env, terminal_on_life_loss=False, env_workers=None)
    config = replace(config, actor=actor, env=env, algorithm=replace(config.algorithm, exploration="schedule"))
    wanted = [len(range(slot, episodes, envs)) for slot in range(envs)]
    returns: list[list[float]] = [[] for _ in wanted]
    # No actor has this incarnation, so these are not the seeds that the policy was trained on.
    with closing(Collector(config, Place(incarnation=2**31))) as collector:
        if difference := collector.spaces.differs_from(policy.spaces):
            raise UsageError(f"the env has {difference}, which the policy was trained on.")
        collector.attach(policy.eval(), deterministic)
        told, steps = time.monotonic(), 0
        while left := sum(max(0, count - len(each)) for count, each in zip(wanted, returns, strict=True)):
            rollout = collector.collect(0)
            for fault in rollout.faults:
                log.warning(fault)
            for slot, score in zip(rollout.episodes.get("slot", ()), rollout.episodes.get("return", ()), strict=True):
                returns[slot].append(float(score))
            steps += actor.rollout_length
            if time.monotonic() - told > 30:
                told = time.monotonic()
                log.warning(f"waiting for {left} of {episodes} episodes to end, after {steps:,} steps of each env")
    return [score for count, each in zip(wanted, returns, strict=True) for score in each[:count]]
