"""Brings a checkpoint's options to format 3. Those of other algorithms stay, and a resume leaves them out."""

from typing import Any


def name_the_distribution(state: dict[str, Any]) -> None:
    """Gives a run that began in format 1 the distribution of its policy."""
    policy = next(iter(state["policies"].values()))
    state["options"].setdefault("distribution", policy["blueprint"]["options"]["distribution"])
