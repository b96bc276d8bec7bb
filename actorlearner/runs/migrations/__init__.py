"""Brings the contents of an older checkpoint to the present format, in memory.

A step changes the checkpoint in place. It spells out the names and rules of its time, so that the code may move on.
"""

from collections.abc import Callable
from typing import Any

from actorlearner.runs.migrations.algorithms import complete_algorithms
from actorlearner.runs.migrations.decisions import write_decisions
from actorlearner.runs.migrations.feeds import complete_feeds
from actorlearner.runs.migrations.format_1 import from_format_1
from actorlearner.runs.migrations.options import name_the_distribution
from actorlearner.runs.migrations.run_state import complete_progress, name_scores

# Format 2 gained entries while it was current, so each of these keeps what a checkpoint already has.
_FROM_FORMAT_2: list[Callable[[dict[str, Any]], None]] = [
    complete_algorithms,
    name_the_distribution,
    complete_feeds,
    complete_progress,
    name_scores,
    write_decisions,
]


def from_format_2(state: dict[str, Any]) -> None:
    """Brings each part of the checkpoint to format 3, in the order of the list."""
    for migrate in _FROM_FORMAT_2:
        migrate(state)


STEPS = {1: from_format_1, 2: from_format_2}
