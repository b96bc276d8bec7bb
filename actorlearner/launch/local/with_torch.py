"""Imports what the children that run a policy need, so that their process server does so once for them all."""

from actorlearner.actor.inference import local
from actorlearner.launch.local import children, evaluation_jobs

__all__ = ["children", "evaluation_jobs", "local"]
