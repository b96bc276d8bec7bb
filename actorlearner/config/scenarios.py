"""Reads scenarios: the `seed` and the `options` with which each episode of a test is reset."""

import json
import numbers
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from actorlearner.config import imports, keywords, secrets

_EXAMPLE = '[{"seed": 1, "options": {"load": 0.9}}, {"seed": 2}]'


class Scenario(NamedTuple):
    seed: int
    options: dict[str, Any] | None


class Scenarios(tuple[dict[str, Any], ...]):
    """Holds scenarios as plain data, so that a run keeps them and not the name of their file."""

    def each(self, first_seed: int) -> list[Scenario]:
        """Returns them for use. One that has no seed of its own gets `first_seed` plus its place."""
        found = []
        for place, entry in enumerate(self):
            options = keywords.usable(keywords.unpack(entry.get("options")), "scenarios")
            found.append(Scenario(entry.get("seed", first_seed + place), options))
        return found


def parse(value: object) -> Scenarios:
    """Takes a list, a JSON or TOML file of one, or a count. A ValueError's text goes on from the option's name."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _decoded(json.loads, value, "its list")
    elif isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    elif isinstance(value, str | os.PathLike):
        value = _read(Path(value).expanduser())
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return Scenarios({} for _ in range(value))
    if not isinstance(value, list | tuple | range):
        raise ValueError(f"takes a list such as {_EXAMPLE}, a file of one, or a count, not {value!r:.80}.")
    return Scenarios(_checked(entry, place) for place, entry in enumerate(value, 1))


def _read(path: Path) -> object:
    if path.suffix.lower() not in (".json", ".toml"):
        raise ValueError(f"takes a .json or a .toml file, not {str(path)!r}.")
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"names {path}, which cannot be read: {getattr(error, 'strerror', error)}.") from None
    if path.suffix.lower() == ".json":
        found = _decoded(json.loads, text, str(path))
    else:
        found = _decoded(tomllib.loads, text, str(path)).get("scenarios")
    if not (isinstance(found, list) and found):
        raise ValueError(f"finds no scenario in {path}. Write {_EXAMPLE} in JSON, or [[scenarios]] tables in TOML.")
    return found


def _decoded(decode: Any, text: str, name: str) -> Any:
    try:
        return decode(text)
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}.") from None


def _checked(entry: object, place: int) -> dict[str, Any]:
    entry = {"seed": entry} if isinstance(entry, numbers.Integral) else entry
    if not isinstance(entry, Mapping) or entry.keys() - {"seed", "options"}:
        raise ValueError(f"has {entry!r:.80} as scenario {place}. Give `seed`, `options` or both, as in {_EXAMPLE}.")
    checked: dict[str, Any] = {}
    if (seed := entry.get("seed")) is not None:
        if not isinstance(seed, numbers.Integral) or int(seed) < 0:
            raise ValueError(f"has the seed {seed!r} in scenario {place}. A seed is a whole number from 0 up.")
        checked["seed"] = int(seed)
    if (options := entry.get("options")) is not None:
        if not isinstance(options, Mapping):
            raise ValueError(f"has the options {options!r:.80} in scenario {place}. They must be a dict.")
        checked["options"] = keywords.pack(options)
        if imports.UNIMPORTABLE in str(checked["options"]):
            raise ValueError(
                f"has an object in the options of scenario {place}, which cannot be saved. "
                "Give numbers, text, dates and NumPy arrays, or a key by which the env looks the object up."
            )
        if secrets.hidden(checked["options"]) != checked["options"]:
            raise ValueError(
                f"has a password or a token in scenario {place}, and scenarios are saved with the run. "
                "Put it in an environment variable, and write {env:NAME} in its place."
            )
    return checked
