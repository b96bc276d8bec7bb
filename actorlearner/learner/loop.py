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
        vote = progress.vote(batch)
        due = [type(hook).__name__ for hook in hooks if hook.is_due()]
        decision = agree(group, vote, due)
        if batch and decision.update:
            for update in trainers.learn_from(batch, progress.fraction):
                for hook in hooks:
                    hook.record(update)
            progress.add(decision)
            source.publish_if_due(progress.version, trainers.weights)
            batch = None
        if progress.goes_on(decision):
            for hook in hooks:
                hook.run(type(hook).__name__ in decision.due)
    for hook in hooks:
        hook.finish()
