"""Turns options into the plain data that files, messages and checkpoints hold."""

from collections.abc import Mapping
from typing import Any

from actorlearner.config import imports, keywords, secrets
from actorlearner.config.schema import KEYWORD_OPTIONS, OPTIONS


def plain(value: object) -> Any:
    """Returns options as they are saved, sent and shown: `packed`, and without secrets."""
    if isinstance(value, Mapping):
        return {name: _without_secrets(name, item) for name, item in packed(value).items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else packed(value)


def _without_secrets(name: str, value: object) -> object:
    if name in KEYWORD_OPTIONS and isinstance(value, list):  # wrappers, of which some have keywords
        return [secrets.hidden(each) if isinstance(each, dict) else each for each in value]
    is_an_algorithms = name not in OPTIONS and isinstance(value, str | list | dict)
    return secrets.hidden(value, name) if name in KEYWORD_OPTIONS or is_an_algorithms else value


def packed(value: object) -> Any:
    """Returns options as TOML, msgpack and a checkpoint can hold them: objects become import paths."""
    if isinstance(value, Mapping):
        if "wrapper" in value:
            return keywords.pack(value)
        return {
            str(key): keywords.pack(item) if key in KEYWORD_OPTIONS and isinstance(item, Mapping) else packed(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [packed(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return value.item()
    return imports.name_of(value)
