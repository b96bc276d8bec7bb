"""Gathers the options that the user set: in a preset or file, in the environment, and as flags or keywords."""

import codecs
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from actorlearner.config import combinations, values
from actorlearner.config.schema import OPTIONS, flag, plain
from actorlearner.errors import UsageError, suggestion

PREFIX = "ACTORLEARNER_"
PRESETS = Path(__file__).parent / "presets"
# TOML has no null. This stands for it inside tables such as env_kwargs.
_NULL = "<none>"


def gather(
    source: str | os.PathLike[str] | None, overrides: Mapping[str, Any], as_flags: bool = False
) -> dict[str, Any]:
    """Overrides beat the environment, which beats the source. Every problem is reported at once."""
    problems: list[str] = []
    options = _from_file(_find(source), problems) if source is not None else {}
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


def to_toml(options: Mapping[str, Any]) -> str:
    top = {name: "none" if value is None else value for name, value in plain(options).items()}
    return tomli_w.dumps(_swap(top, None, _NULL))


def _swap(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_swap(item, old, new) for item in value]
    return new if value == old else value


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source).lower() in preset_names():
        return PRESETS / f"{str(source).lower()}.toml"
    hint = suggestion(str(source), preset_names()) or " `actorlearner presets` lists them; name an env with --env."
    raise UsageError(f"{str(source)!r} is neither a file nor a preset.{hint}")


def _from_file(path: Path, problems: list[str]) -> dict[str, Any]:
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

    return parse_all(_swap(raw, _NULL, None), problems, str, place)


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
