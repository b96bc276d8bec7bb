"""Reads and writes options as TOML."""

import codecs
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from actorlearner.config.schema import plain
from actorlearner.errors import UsageError

# TOML has no null. This stands for it inside tables such as env_kwargs.
_NULL = "<none>"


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
    try:
        lines = _decode(path.read_bytes(), path).splitlines()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    # Text that was copied from a web page has no-break spaces.
    lines = [re.sub(r"^[^\"']*", lambda bare: bare[0].replace("\N{NO-BREAK SPACE}", " "), line) for line in lines]
    for number, line in enumerate(lines, 1):
        # TOML reads "C:\new\runs" as holding a line feed and a carriage return.
        if re.match(r'\s*[\w-]+\s*=\s*"(?:[A-Za-z]:|\.{0,2}|[\w -]+)\\[^\\"u]', line):
            raise UsageError(
                f"{path}, line {number}: a backslash in double quotes is an escape. Use / or single quotes."
            )
    try:
        raw = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"line (\d+)", str(error))
        number = int(found[1]) if found else len(lines)
        raise UsageError(
            f"{path}, line {number}: {str(error).partition(' (at')[0]} in `{lines[number - 1].strip()}`. Each line is "
            'key = value, once for each key, with text such as "1M" in straight quotes, true and false in lower '
            "case, and a dot for decimals."
        ) from None
    for line in lines:  # TOML has read 500.000 as 500.0
        found = re.match(r"\s*([\w-]+)\s*=\s*([1-9]\d{0,2}\.\d{3})\s*(#|$)", line)
        if found and isinstance(raw.get(found[1]), float):
            raw[found[1]] = found[2]

    def place(key: str) -> str:
        pattern = re.compile(rf"""\s*\[*["']?{re.escape(key)}["']?\s*[=.\]]""")
        return next((f"{path}, line {n}: " for n, line in enumerate(lines, 1) if pattern.match(line)), f"{path}: ")

    return _swap(raw, _NULL, None), place


def _decode(data: bytes, path: Path) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
        # Comments do not matter, whatever their encoding.
        data = re.sub(rb"(?m)^[ \t]*#[^\r\n]*", b"", data.removeprefix(codecs.BOM_UTF8))
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = data[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}, line {number}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.") from None
