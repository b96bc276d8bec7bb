"""Reads and writes options as TOML."""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import tomli_w

from actorlearner.config import secrets
from actorlearner.config.schema import plain
from actorlearner.errors import UsageError, explain_os_error

# TOML has no null. This stands for it inside tables such as env_kwargs.
_NULL = "<none>"
# TOML would read these lines without complaint, and not as they were meant.
_MISREAD = {
    r'\s*[\w-]+\s*=\s*"([A-Za-z]:|\.{0,2}|[\w -]+)\\[^\\"u]': "a backslash escapes. Use / or single quotes.",
    r"""([^#"']|"[^"]*"|'[^']*')*["'][^"']*\ufffd""": "the text is not UTF-8 or UTF-16. Save the file as UTF-8.",
}


def dumps(options: Mapping[str, Any]) -> str:
    top = {name: "none" if value is None else value for name, value in plain(options).items()}
    return tomli_w.dumps(_swap(top, None, _NULL))


def _swap(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_swap(item, old, new) for item in value]
    return new if value == old else value


def read(path: Path) -> tuple[dict[str, Any], Callable[[str], str]]:
    """Returns the file's unparsed options, and a function that says where in the file a key stands."""
    with explain_os_error(f"read {path}"):
        text = path.read_text(json.detect_encoding(path.read_bytes()), "replace")
    text = re.sub(r"(?m)^[^\"'\n]*", lambda bare: bare[0].replace("\xa0", " "), text)  # as copied from a web page
    lines = text.split("\n")
    for (number, line), pattern in product(enumerate(lines, 1), _MISREAD):
        if re.match(pattern, line):
            raise UsageError(f"{path}, line {number}: {_MISREAD[pattern]}")
    try:
        raw = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = int(found[1]) if (found := re.search(r"line (\d+)", str(error))) else len(lines)
        quoted = secrets.hidden(lines[number - 1].strip())
        raise UsageError(
            f"{path}, line {number}: {str(error).partition(' (at')[0]} in `{quoted}`. Each line is "
            'key = value, once for each key, with text such as "1M" in straight quotes, true and false in lower '
            "case, and a dot for decimals."
        ) from None
    # Decimals stay as they were typed, so that a count of 500.000 is not taken for 500.
    raw |= {key: typed for key, typed in tomllib.loads(text, parse_float=str).items() if type(raw[key]) is float}

    def place(key: str) -> str:
        pattern = re.compile(rf"""\s*\[*["']?{re.escape(key)}["']?\s*[=.\]]""")
        return next((f"{path}, line {n}: " for n, line in enumerate(lines, 1) if pattern.match(line)), f"{path}: ")

    return _swap(raw, _NULL, None), place
