"""Reads and writes options as TOML."""

import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path

import tomli_w

from actorlearner.config.plain_data import plain
from actorlearner.errors import UsageError, explain_os_error

# TOML has no null. This stands for it inside tables such as env_kwargs.
_NULL = "<none>"
# TOML would read a Windows path such as "C:\new" without complaint, and not as it was meant.
_WINDOWS_PATH = re.compile(r'\s*[\w-]+\s*=\s*"([A-Za-z]:|\.{0,2}|[\w -]+)\\[^\\"u]')


def dumps(options: Mapping[str, object]) -> str:
    saved = {name: "none" if value is None else _swap(value, None, _NULL) for name, value in plain(options).items()}
    return tomli_w.dumps(saved)


def _swap(value: object, old: object, new: object) -> object:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_swap(item, old, new) for item in value]
    return new if value == old else value


def read(path: Path) -> tuple[dict[str, object], Callable[[str], str]]:
    """Returns the file's unparsed options, and a function that says where in the file a key stands."""
    try:
        with explain_os_error(f"read {path}"):
            text = path.read_text("utf-8-sig")
        lines = text.split("\n")
        for number, line in enumerate(lines, 1):
            if _WINDOWS_PATH.match(line):
                raise UsageError(f"{path}, line {number}: a backslash escapes. Use / or single quotes.")
        raw = tomllib.loads(text)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{path}: {error}. Each line is key = value, once for each key, with text such as "1M" in straight quotes, '
            "true and false in lower case, a dot for decimals, and no no-break spaces. Save the file as UTF-8."
        ) from None
    # Decimals stay as they were typed, so that a count of 500.000 is not taken for 500.
    raw |= {key: typed for key, typed in tomllib.loads(text, parse_float=str).items() if type(raw[key]) is float}

    def place(key: str) -> str:
        pattern = re.compile(rf"""\s*\[*["']?{re.escape(key)}["']?\s*[=.\]]""")
        return next((f"{path}, line {n}: " for n, line in enumerate(lines, 1) if pattern.match(line)), f"{path}: ")

    return {key: _swap(value, _NULL, None) for key, value in raw.items()}, place
