"""Fills in the state of the algorithms and of the discount, which older checkpoints lack or keep elsewhere."""

from collections.abc import Mapping
from typing import Any


def complete_algorithms(state: dict[str, Any]) -> None:
    """Tells an algorithm by what it has saved, since it may be a user's subclass of any name."""
    for policy in state["policies"].values():
        if (algorithm := policy.get("algorithm")) is None:
            continue
        policy.setdefault("horizon", {"episodes": 0.0, "mean_length": 0.0})
        if isinstance(algorithm.get("target"), Mapping):  # DQN in format 1
            policy["parts"].setdefault("target", algorithm["target"])
        elif "log_temperature" in policy["parts"]:  # SAC
            algorithm.setdefault("awaits_termination", True)
        elif "advantage_variance" in algorithm or state["options"].get("advantage_memory") == 0:  # an actor-critic
            algorithm.setdefault("advantage_variance", [0.0, 0.0])
            steering = {name: algorithm.pop(name, 0.0) for name in ("log_entropy_factor", "entropy_progress")}
            algorithm.setdefault("entropy_steering", steering)
