"""This package makes and steps envs. Only `ProcessVectorEnv` is public."""

from actorlearner.envs.pool.vector_env import ProcessVectorEnv

__all__ = ["ProcessVectorEnv"]
