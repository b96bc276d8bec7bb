"""Reads an option's value, as people write it, into the type that the schema gives it."""

import datetime
import json
import logging
import math
import numbers
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import product
from operator import ge, gt, le
from typing import Literal, get_args, get_origin

from actorlearner.config import keywords, scenarios, secrets
from actorlearner.config.option import Option, Reference
from actorlearner.errors import suggestion

log = logging.getLogger(__name__)
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}
_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*([kmgb]?)")
BOOLEANS = keywords.TRUTH_WORDS | {"1": True, "0": False}
_LITERALS = {"None": "null", "NONE": "null", "NULL": "null"}


def parse(entry: Option, value: object) -> object:
    """Returns `value` as the option's type, or raises a ValueError whose text goes on from the option's name."""
    kind = entry.bare_type
    if kind is not entry.type and (value is None or (isinstance(value, str) and value.lower() in ("none", "null"))):
        return None
    parsed = seconds(value) if entry.time else _convert(kind, value)
    limits = [(entry.least, ge, "at least"), (entry.above, gt, "above"), (entry.most, le, "at most")]
    for number, (limit, holds, words) in product(parsed if isinstance(parsed, tuple) else [parsed], limits):
        if limit is not None and not holds(number, limit):
            raise ValueError(f"must be {words} {limit}, not {number}.")
    return parsed


def count(value: object) -> int:
    if value is None or isinstance(value, Mapping):
        raise ValueError(f"takes whole numbers such as 64 or 1M, not {value!r}.")
    number = _number(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
        raise ValueError(f"is ambiguous as {value!r}: write a count without a dot, as in {value.replace('.', '_')}.")
    if number != int(number):
        raise ValueError(f"must be a whole number, not {value!r}.")
    return int(number)


def seconds(value: object) -> float:
    """Reads a length of time, such as 90, 90s, 5m or 2h. A count such as 1k or 1M is that many seconds."""
    text = str(value).strip()
    if re.fullmatch(r"[\d._]+\s*M", text):
        log.warning(f"{text} is taken for {_number(text):,.0f} seconds. For minutes, write {text.lower()}.")
    elif found := re.fullmatch(rf"(.*[\d.])\s*({'|'.join(_UNITS)})", text.lower()):
        with suppress(ValueError):
            return float(_number(found[1]) * _UNITS[found[2]])
    if "," in text or _NUMBER.fullmatch(text.lower().replace("_", "")):
        return float(_number(value))
    raise ValueError(f"must be a time with one unit, such as 90, 90s, 1.5m or 2h, not {value!r}.")


def _convert(kind: object, value: object) -> object:
    origin = get_origin(kind)
    if kind is scenarios.Scenarios:
        return scenarios.parse(value)
    if kind == dict[str, float]:
        return {key: float(_number(item)) for key, item in _table(value).items()}
    if origin is Literal:
        return _choice({str(choice): choice for choice in get_args(kind)}, value)
    if origin is tuple:
        return tuple(_convert(get_args(kind)[0], item) for item in _items(value, get_args(kind)[0] is int))
    if origin is dict:
        return keywords.unpack(_table(value))
    if kind is bool:
        if str(value).strip().lower() not in BOOLEANS:
            raise ValueError(f"must be true or false, not {value!r}.")
        return BOOLEANS[str(value).strip().lower()]
    if kind is int:
        return count(value)
    if kind is float:
        return float(_number(value))
    if isinstance(value, str | os.PathLike) and (text := str(os.fspath(value)).strip()):
        if any(character < " " for character in text):
            raise ValueError(f"has a control character in {text!r}. In a file, write a path with / or single quotes.")
        return text
    if isinstance(value, Mapping) and "wrapper" not in value:
        raise ValueError("must not be a table. Options are top-level keys: remove the heading.")
    if kind is Reference and (callable(value) or isinstance(value, Mapping)):
        return keywords.unpack(value)
    if kind is Reference and hasattr(value, "reset"):
        raise ValueError(
            "takes a function that makes the env, such as `lambda: MyEnv()`, since each actor needs its own."
        )
    if kind is str and type(value).__name__ == "device":
        return str(value)
    raise ValueError(f"must be {'text' if kind is str else 'a name, an import path or a callable'}, not {value!r}.")


def _number(value: object) -> Decimal:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        return Decimal(int(value)) if isinstance(value, numbers.Integral) else Decimal(float(value))
    text = str(value).strip().lower().replace("_", "").replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){2,}", text):
        text = text.replace(",", "")
    if (match := _NUMBER.fullmatch(text)) and math.isfinite(number := Decimal(match[1]) * _SUFFIXES[match[2]]):
        return number
    if isinstance(value, str) and "," in text:
        raise ValueError(f"is ambiguous as {value!r}: write decimals with a dot and thousands with _ or nothing.")
    if callable(value):
        raise ValueError("takes a number, and no function. A schedule has its own option, such as lr_schedule.")
    raise ValueError(f"must be a finite number such as 0.5, 1e6 or 1M, not {value!r}.")


def _choice(choices: dict[str, object], value: object) -> object:
    text = str(value).strip().lower().replace("-", "_")
    text = {"true": "on", "false": "off"}.get(text, text)
    if text not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}, not {value!r}.{suggestion(text, choices)}")
    return choices[text]


def _items(value: object, of_numbers: bool) -> Sequence[object]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) == 1 and isinstance(items[0], str):
        text = items[0].strip()
        if of_numbers:
            return text.strip("[]()").replace(",", " ").split()
        if text.startswith("[") and isinstance(listed := _literal(text), list):
            return listed
        if isinstance(value, str) and ".py:" not in text:  # a file's path may hold spaces
            return text.split()
    return items


def _table(value: object) -> dict[str, object]:
    if isinstance(value, Mapping):
        return dict(value)
    table: dict[str, object] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, str) and item.lstrip().startswith("{") and isinstance(whole := _literal(item), dict):
            table.update(whole)
        elif isinstance(item, str) and re.match(r"[\w/.-]+\s*=", item):
            key, _, text = item.partition("=")
            table[key.strip()] = _keyword(key.strip(), text.strip())
        else:
            raise ValueError(f"must be a table, JSON or KEY=VALUE pairs, not {secrets.hidden(item)!r}.")
    return table


def _keyword(name: str, text: str) -> object:
    try:
        return _literal(text)
    except ValueError:
        if secrets.hidden(text, name) != secrets.HIDDEN:
            raise
        return text  # a password may start with a bracket


def _literal(text: str) -> object:
    """Reads a value in JSON or TOML notation, or else returns the text itself."""
    try:
        return json.loads(_LITERALS.get(text, text.lower() if text.lower() in ("true", "false") else text))
    except ValueError:
        try:
            found = tomllib.loads(f"value = {text}")["value"]
            return text if isinstance(found, datetime.date | datetime.time) else found
        except ValueError:
            if text.startswith(("[", "{")) and not secrets.VARIABLE.match(text):
                raise ValueError(f"has {secrets.hidden(text)!r}, which is neither JSON nor TOML.") from None
            return text
