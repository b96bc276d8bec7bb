"""Gathers the options that the user set: in a preset or file, in the environment, and as flags or keywords."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from actorlearner.config import combinations, toml, values
from actorlearner.config.schema import OPTIONS, flag
from actorlearner.errors import UsageError, suggestion

PREFIX = "ACTORLEARNER_"
PRESETS = Path(__file__).parent / "presets"


def gather(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any], as_flags: bool = False
) -> dict[str, Any]:
    """Overrides beat the environment, which beats the source. Every problem is reported at once."""
    problems: list[str] = []
    raw, place = toml.read(_find(source)) if source is not None else ({}, str)
    options = parse_all(raw, problems, str, place)
    variables = {name.removeprefix(PREFIX): text for name, text in os.environ.items() if name.startswith(PREFIX)}
    options |= parse_all(variables, problems, lambda name: PREFIX + name.upper())
    options |= parse_all(overrides, problems, flag if as_flags else str)
    if problems and "env" in options:  # otherwise these are checked once the env has been looked at
        problems += combinations.problems(combinations.provisional(options), options.get("algo") == "dqn")
    refuse(problems)
    return options


def restore(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Options from a checkpoint or a learner."""
    problems: list[str] = []
    options = parse_all(saved, problems, str)
    refuse(problems)
    return options


def parse_all(
    raw: Mapping[str, Any],
    problems: list[str],
    spell: Callable[[str], str],
    place: Callable[[str], str] = lambda key: "",
) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in raw.items():
        name = key.strip().lower().replace("-", "_")
        if name not in OPTIONS:
            hint = suggestion(name, OPTIONS, spell)
            if isinstance(value, Mapping) and not hint:
                hint = " Options are top-level keys: remove the heading."
            problems.append(f"{place(key)}unknown option {spell(key)}.{hint}")
        elif name in options:
            problems.append(f"{place(key)}{spell(name)} is given twice, in two spellings. Keep one.")
        else:
            try:
                options[name] = values.parse(OPTIONS[name], value)
            except ValueError as error:
                problems.append(f"{place(key)}{spell(name)} {error}")
    return options


def refuse(problems: list[str]) -> None:
    if problems:
        raise UsageError(problems[0] if len(problems) == 1 else "\n  ".join([f"{len(problems)} problems:", *problems]))


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source).lower() in preset_names():
        return PRESETS / f"{str(source).lower()}.toml"
    hint = suggestion(str(source), preset_names()) or " `actorlearner presets` lists them; name an env with --env."
    raise UsageError(f"{str(source)!r} is neither a file nor a preset.{hint}")
