"""Describes what the user asks a launcher for, and what comes back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, final

from actorlearner.runs.records import Summary

Callback = Callable[..., object]  # takes a report, and `run` if it has a parameter of that name


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any]
    mode: str = "train"  # or "learner", which starts no actors
    resume: Path | None = None
    callbacks: tuple[Callback, ...] | None = None  # None keeps those of a run that is resumed
    saved_learners: int | None = None  # of the run that is resumed


@final
class Submission(TypedDict, total=False):
    """Stands in for the summary of a run that has been handed to SLURM. A script that is only printed has no job."""

    job_id: str


class Outcome(NamedTuple):
    folder: Path
    summary: Summary | Submission
    rank: int = 0

    @property
    def signal(self) -> int | None:
        """Returns the signal that stopped the run, if one did."""
        return self.summary.get("signal") if "env_steps" in self.summary else None
