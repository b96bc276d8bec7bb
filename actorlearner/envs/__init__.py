"""Env back ends. Only `ProcessVectorEnv` is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actorlearner.envs.pool.vector_env import ProcessVectorEnv

__all__ = ["ProcessVectorEnv"]


def __getattr__(name: str) -> Any:
    # On first use, so that the other back ends do not pay for it.
    if name in __all__:
        return getattr(import_module("actorlearner.envs.pool.vector_env"), name)
    raise AttributeError(f"module 'actorlearner.envs' has no attribute {name!r}")
