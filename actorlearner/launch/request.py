"""Describes what the user asks a launcher for, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Callback = Callable[..., object]  # takes a report, and `run` if it has a parameter of that name


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any]
    mode: str = "train"  # or "learner", which starts no actors
    resume: Path | None = None
    callbacks: tuple[Callback, ...] | None = None  # None keeps those of a run that is resumed
    saved_learners: int | None = None  # of the run that is resumed


class Outcome(NamedTuple):
    folder: Path
    summary: dict[str, Any]
    rank: int = 0
