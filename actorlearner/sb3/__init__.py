"""Works with Stable-Baselines3: gives it our worker pool, and takes its models over."""

from actorlearner.config import imports

imports.require_extra("sb3", "actorlearner.sb3", "stable_baselines3")

from actorlearner.sb3.conversion import convert  # noqa: E402
from actorlearner.sb3.vec_env import DistributedVecEnv  # noqa: E402

__all__ = ["DistributedVecEnv", "convert"]
