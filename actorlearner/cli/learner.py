"""Run the learner alone, for actors that are started elsewhere."""

from argparse import Namespace

from actorlearner.cli import train

configure = train.configure


def run(arguments: Namespace) -> int:
    return train.run(arguments, "learner")
