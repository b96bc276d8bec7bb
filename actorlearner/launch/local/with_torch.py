"""Imports what the children that run a policy need, so that their process server does so once for them all."""

from actorlearner.inference import local
from actorlearner.launch.local import children

__all__ = ["children", "local"]
