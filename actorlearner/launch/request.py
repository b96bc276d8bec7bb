"""Gathers what the user asks a launcher for, with all its problems at once, and describes what comes back."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, final

from actorlearner.config import loading
from actorlearner.errors import UsageError
from actorlearner.runs.records import Summary

Callback = Callable[..., object]  # takes a report, and `run` if it has a parameter of that name


@dataclass(frozen=True)
class Request:
    options: Mapping[str, Any]
    mode: str = "train"  # or "learner", which starts no actors
    resume: Path | None = None
    callbacks: tuple[Callback, ...] | None = None  # None keeps those of a run that is resumed
    is_one_of_many: bool = False  # whether it is a run of a study, which a cluster is to spread over its nodes


@final
class Submission(TypedDict, total=False):
    """Stands in for the summary of a run that has been handed to SLURM. A script that is only printed has no job."""

    job_id: str


@dataclass(frozen=True)
class Result:
    """Says how a run ended. `summary` is its summary.json, whose entries are attributes too."""

    run_dir: Path
    summary: Summary | Submission | dict[str, Any]  # the last is that of a study

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["summary"][name]
        except KeyError:
            raise AttributeError(name) from None


def gather(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, object], as_flags: bool = False
) -> dict[str, Any]:
    """Leaves an algorithm's own options unparsed unless there is a problem, so that torch is not imported yet."""
    problems: list[str] = []
    options = loading.gather(source, overrides, as_flags, problems)
    if problems:
        with suppress(UsageError):
            complete(options, problems)
    loading.refuse(problems)
    return options


def complete(given: Mapping[str, object], problems: list[str] | None = None) -> dict[str, Any]:
    """Parses the options that only an algorithm knows. `problems` are those that have been found already."""
    from actorlearner.algorithms import registry

    problems = [] if problems is None else problems
    options = loading.parse_rest(given, registry.all_options(registry.find(given.get("algo", registry.AUTO))), problems)
    if options.get("env_backend") == "tensor":
        options = {"actors": 0} | options
    if problems and "env" in options:  # otherwise these are checked once the env has been looked at
        problems += registry.problems(registry.provisional(options))
    loading.refuse(problems)
    return options
