"""This package makes and steps envs. Only `ProcessVectorEnv` and `from_loop` are public."""

from actorlearner.envs.loops import from_loop
from actorlearner.envs.pool.vector_env import ProcessVectorEnv

__all__ = ["ProcessVectorEnv", "from_loop"]
