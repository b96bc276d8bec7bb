"""Asynchronous actor-learner reinforcement learning. docs/python.md lists what is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from actorlearner.errors import RunFailed, UsageError

if TYPE_CHECKING:
    from actorlearner.launch.api import load_policy, make_policy, save_policy, train
    from actorlearner.launch.request import Result
    from actorlearner.tools.api import compare, evaluate, export, record, search

__all__ = [
    "Result",
    "RunFailed",
    "UsageError",
    "compare",
    "evaluate",
    "export",
    "load_policy",
    "make_policy",
    "record",
    "save_policy",
    "search",
    "train",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `--help` and env workers import neither torch nor the trainer.
    if name in __all__:
        layer = "tools" if name in ("compare", "evaluate", "export", "record", "search") else "launch"
        return getattr(import_module(f"actorlearner.{layer}.api"), name)
    if name in ("envs", "sb3"):
        return import_module(f"actorlearner.{name}")
    raise AttributeError(f"module 'actorlearner' has no attribute {name!r}")
