"""Works with Stable-Baselines3: gives it our worker pool, and takes its models over."""

from importlib import import_module

try:
    import_module("stable_baselines3.common.vec_env")
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "stable_baselines3":
        raise
    raise ModuleNotFoundError(
        "actorlearner.sb3 needs Stable-Baselines3, from the `sb3` extra: in the checkout, pip install '.[sb3]'.",
        name=error.name,
    ) from None

from actorlearner.sb3.conversion import convert
from actorlearner.sb3.vec_env import DistributedVecEnv

__all__ = ["DistributedVecEnv", "convert"]
