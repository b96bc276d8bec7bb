"""Turns the keyword arguments for a user's env, wrappers, network and algorithm into plain data, and back.

What TOML and msgpack cannot hold becomes a table of one tagged entry, such as {"<tuple>": [8, 8]}.
"""

import datetime
import os
import re
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

from actorlearner.config import imports, secrets
from actorlearner.errors import UsageError

IMPORT = "<import>"
TRUTH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def pack(value: Any) -> object:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        if all(type(key) is str for key in value):
            return {key: pack(item) for key, item in value.items()}
        return {"<items>": [[pack(key), pack(item)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        items = [pack(item) for item in value]
        return items if type(value) is list else {"<tuple>": items}
    if isinstance(value, PurePath):
        return {"<path>": os.fspath(value)}
    if isinstance(value, datetime.date | datetime.time):
        return {f"<{type(value).__name__}>": value.isoformat()}
    if type(value).__module__ == "numpy" and getattr(getattr(value, "dtype", None), "kind", "O") in "biufU":
        return value.item() if value.shape == () else {"<array>": [value.tolist(), value.dtype.str]}
    name = f"{imports.name_of(type(value))}.{value.name}" if isinstance(value, Enum) else imports.name_of(value)
    return name if name.startswith(imports.UNIMPORTABLE) else {IMPORT: name}


def unpack(value: object) -> Any:
    """Undoes `pack`. What is not tagged is left as it is, so this may be called on what a user gave."""
    if type(value) is list:
        return [unpack(item) for item in value]
    if type(value) is not dict:
        return value
    match list(value.items()):
        case [("<tuple>", list(items))]:
            return tuple(map(unpack, items))
        case [("<items>", list(pairs))]:
            return {unpack(key): unpack(item) for key, item in pairs}
        case [("<path>", str(text))]:
            return Path(text)
        case [("<date>" | "<time>" | "<datetime>" as tag, str(text))]:
            return getattr(datetime, tag[1:-1]).fromisoformat(text)
        case [("<array>", [items, str(dtype)])]:
            import numpy as np

            return np.array(items, dtype)
        case [("<import>", str(name))]:
            return imports.load(name, "keyword argument")
    return {key: unpack(item) for key, item in value.items()}


def usable(value: object, option: str) -> Any:
    """Returns keyword arguments as the user's code is to get them, or refuses ones of which a part is missing."""
    require_whole(value, option)
    return secrets.filled(value, option)


def for_call(function: Callable[..., object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Returns keyword arguments with words such as `no` and `off` as booleans, where the parameter is one."""
    words = {
        name: TRUTH_WORDS[text.lower()]
        for name, text in kwargs.items()
        if isinstance(text, str) and text.lower() in TRUTH_WORDS
    }
    return {**kwargs, **{name: truth for name, truth in words.items() if _takes_boolean(function, name)}}


def _takes_boolean(function: Callable[..., object], name: str) -> bool:
    """Goes by the parameter's annotation, or else by its default. A class may pass it on to its parents."""
    for named in map(imports.parameters, function.__mro__ if isinstance(function, type) else [function]):
        if (parameter := named.get(name)) is None:
            continue
        if parameter.annotation is parameter.empty:
            return isinstance(parameter.default, bool)
        kinds = set(re.findall(r"\w+", str(parameter.annotation)))
        return "bool" in kinds and not kinds & {"str", "Literal"}
    return False


def updated(saved: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    """Returns saved keyword arguments with the user's changes. Giving none at all drops the saved ones."""
    return {**saved, **given} if given else {}


def require_whole(value: object, option: str) -> None:
    """Refuses keyword arguments from a saved run, or a learner, that lack an object which could not be saved."""
    if isinstance(value, str) and value.startswith(imports.UNIMPORTABLE):
        raise UsageError(
            f"{option} held a {value.removeprefix(imports.UNIMPORTABLE)}, which cannot be saved or sent. "
            f"Give {option} again, or make the object inside a function that has an import path."
        )
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        require_whole(item, option)
