"""Builds a run's parts without running it."""

from contextlib import closing

import numpy as np
import torch

from actorlearner.actor.inference.local import collector_for
from actorlearner.algorithms.group import Group
from actorlearner.config import loading
from actorlearner.config.schema import ComputeConfig
from actorlearner.envs.identity import ActorIdentity
from actorlearner.fast.acting import runner_for
from actorlearner.launch.plan import Plan
from actorlearner.launch.policies import first_policy
from actorlearner.launch.resolve import resolve
from actorlearner.learner.trainer import Trainer

SMALL = {"actors": 0, "envs_per_actor": 4, "rollout_length": 8, "device": "cpu", "precision": "fp32"}


def plan_for(**options):
    return Plan(*resolve(loading.gather(None, SMALL | options), "train"), "train")


def trainer_for(plan, device="cpu", group=None):
    return Trainer(plan.config, first_policy(plan), torch.device(device), group or Group())


def choose(policy, obs, deterministic=False, seed=0):
    """Returns the fastest runner's choice for prepared observations."""
    slots = len(next(iter(obs.values())))
    runner = runner_for(policy, ComputeConfig(), np.linspace(0, 1, slots), seed, deterministic)
    runner.refresh()
    return runner.choose(obs, runner.blank(slots).core, None)


def rollouts_of(plan, policy=None, count=1, identity=None):
    with closing(collector_for(policy or first_policy(plan), plan.config, identity or ActorIdentity())) as collector:
        return [collector.collect(0) for _ in range(count)]


def tensors(rollout):
    return rollout.map(torch.from_numpy)


def stir(policy, size=0.1):
    """Fresh policies are all but uniform, which would hide a fault of alignment."""
    with torch.no_grad():
        for parameter in policy.network.parameters():
            spread = size if parameter.ndim < 2 else 10 * size / parameter[0].numel() ** 0.5
            parameter.add_(torch.randn(parameter.shape) * spread)
    return policy


def update(trainer, rollout):
    """Learns from a rollout, and leaves the normalisers of the observations as they are."""
    metrics = trainer.update_path.update(trainer.feed.batch(rollout, 0.0), 0.0)
    trainer.feed.after_update()
    return metrics
