"""Targets, losses and gradient steps. Subclassing is provisional: see docs/algorithms.md."""

from typing import Any

from actorlearner import imports
from actorlearner.algorithms.a2c import A2C
from actorlearner.algorithms.base import ActorCritic, Algorithm
from actorlearner.algorithms.dqn import DQN
from actorlearner.algorithms.impala import IMPALA
from actorlearner.algorithms.ppo import APPO, PPO
from actorlearner.errors import UsageError, suggestion

__all__ = ["A2C", "APPO", "DQN", "IMPALA", "PPO", "ActorCritic", "Algorithm"]

BUILT_IN: dict[str, type[Algorithm]] = {kind.defaults: kind for kind in (IMPALA, APPO, PPO, A2C, DQN)}


def find(reference: Any) -> type[Algorithm]:
    if isinstance(reference, str) and ":" not in reference and not reference.startswith(imports.UNIMPORTABLE):
        if reference.lower() not in BUILT_IN:
            hint = suggestion(reference.lower(), BUILT_IN)
            raise UsageError(f"unknown algorithm {reference!r}.{hint} Use {', '.join(BUILT_IN)} or an import path.")
        return BUILT_IN[reference.lower()]
    found = imports.load(reference, "algo")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UsageError(
            f"the algo {imports.name_of(reference)} must be a subclass of actorlearner.algorithms.Algorithm."
        )
    return found
