"""Says how costs stand to their limits."""

from collections.abc import Mapping

from actorlearner.runs.console import number

TOLERANCE = 0.05  # of a limit, by which the mean over some episodes may pass it by chance


def excess(limits: Mapping[str, float], costs: Mapping[str, float]) -> float:
    """Returns by what part of its limit the worst cost passes it, or 0 if all are kept."""
    return max([0.0, *((costs[key] - limit) / (abs(limit) or 1) for key, limit in limits.items())])


def against(limits: Mapping[str, float], costs: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {number(costs[key])} (limit {limit:,.12g})" for key, limit in limits.items())
