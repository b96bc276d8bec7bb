"""Asynchronous actor-learner reinforcement learning. docs/python.md lists what is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from actorlearner.errors import RunFailed, UsageError

if TYPE_CHECKING:
    from actorlearner.launch.api import Result, load_policy, train

__all__ = ["Result", "RunFailed", "UsageError", "load_policy", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and env workers import neither torch nor the trainer.
    if name in __all__:
        return getattr(import_module("actorlearner.launch.api"), name)
    raise AttributeError(f"module 'actorlearner' has no attribute {name!r}")
