"""Gathers the options that the user set, and reports all their problems at once."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actorlearner.config import loading
from actorlearner.errors import UsageError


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
