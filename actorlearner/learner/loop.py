"""Holds the learner loop, which every rank runs."""

from actorlearner.algorithms.group import Group
from actorlearner.learner.hooks import Hooks
from actorlearner.learner.progress import Progress, agree
from actorlearner.learner.sources import Source
from actorlearner.learner.trainer import Trainers


def learn(source: Source, trainers: Trainers, group: Group, progress: Progress, hooks: Hooks) -> None:
    """Learns until the ranks agree to stop. A rank keeps its batch until every rank has one."""
    batch = None
    while not progress.stop_reason:
        batch = batch or source.get(progress.version)
        decision = agree(group, progress.vote(batch), hooks.due())
        if batch and decision.update:
            for update in trainers.learn_from(batch, progress.fraction):
                hooks.record(update)
            progress.add(decision)
            source.publish_if_due(progress.version, trainers.weights)
            batch = None
        if progress.goes_on(decision):
            hooks.run(decision)
    hooks.finish()
