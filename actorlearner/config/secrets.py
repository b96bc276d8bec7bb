"""Keeps passwords and tokens in keyword arguments out of what is saved or shown.

A secret is known by its keyword's name or by its place in a URL, and `HIDDEN` is saved in its place.
`{env:NAME}` stands for an environment variable. It is saved as it is, and read where the value is used.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from actorlearner.config import imports
from actorlearner.errors import UsageError, conceal

HIDDEN = "<secret>"
VARIABLE = re.compile(r"\{env:(\w+)\}")

# These match a name's words, in lower case and joined by underscores.
_PASSWORD = r"[a-z]*(pass_?(word|wd|phrase|code)s?|pwd)|pw|pin_code"
_KEY_OWNERS = (
    "api|access|secret|private|auth|account|app|client|consumer|master|admin|service|subscription|licen[cs]e|"
    "signing|encryption|session|shared|ssh|deploy|server|aws|azure|gcp|google|openai|anthropic|hf|wandb"
)
_SECRET = (
    rf"{_PASSWORD}|({_KEY_OWNERS})_?keys?|[a-z]*apikey|[a-z]*token|(api|access|auth)_tokens|[a-z]*secrets?|"
    r"credentials?|creds|auth|authori[sz]ation|bearer|jwt|cookie|webhook|"
    r"(^|(?<=db_)|(?<=user_)|(?<=smtp_)|(?<=ftp_)|(?<=proxy_))pass$"
)
# A name that ends so says something about a secret, and a language model's special tokens are no secrets at all.
_HARMLESS = re.compile(
    r"_(file|path|dir|name|type|kind|mode|method|scheme|format|env|var|id|ids|field|column|user|username|host|word|"
    r"size|dim|length|count|limit|budget|embedding|encoder|pooling)$|(?<!web)(?<!hook)_(url|uri|endpoint)$|"
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|next|first|last|per)_token"
)
_SECRET_NAME = re.compile(rf"(^|_)({_SECRET})(_|$)")
_PASSWORD_NAME = re.compile(rf"(^|_)({_PASSWORD})$")
_SECRET_IN_A_QUERY = re.compile(r"(^|_)(key|sig|signature)$")
_LEAST_SECRET_NUMBER = 10**6  # a smaller one under a name such as `token` is an index or a count
_PLAIN_WORD = re.compile(r".|[a-z]{1,5}")  # as in token="cls" or auth="none"

_USER = r"(?:\{env:\w+\}|[^\s:/@])*+"
_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        rf"://{_USER}:(?!\d+[/?])(?P<value>[^\s@]+(?:@[^\s@/]*)*)@",
        r"https?://(?P<value>[^\s:/@]+)@",
        r"(?i)\bbearer (?P<value>[\w.~+/=-]{8,})",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<value>[^\s?]+)",
    )
]
# As in a URL's query, a connection string, a command line, a header or JSON.
_PAIR = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]++)(?:\s*=\s*|["']\s*:\s*|:\s+|(?<=[a-z])\s+(?P<spaced>))"""
    r"""(?=(?P<value>"[^"]+"|'[^']+'|(?:Basic |Bearer |Token )?[^\s&;"']+))"""
)
_TAGS_OF_NAMES = ({"<import>"}, {"<path>"})


def hidden(value: object, name: str = "") -> Any:
    """Returns a keyword's value, or a table of them, with `HIDDEN` in place of each secret."""
    return _replaced(value, name, lambda secret: HIDDEN)


def comparable(value: object, name: str = "") -> Any:
    """Returns what `hidden` does, but the same whether a secret was given itself or by a variable's name."""
    return hidden(_mapped(value, lambda text: VARIABLE.sub(r"variable-\1", text)), name)


def is_lacking(value: object) -> bool:
    """Says whether a secret has been left out of a value."""
    return any(HIDDEN in text for text in _texts(value))


def variables_in(value: object) -> list[str]:
    return [name for text in _texts(value) for name in VARIABLE.findall(text)]


def require(value: object, option: str) -> None:
    """Refuses an option's value that lacks a secret, or that names a variable which is not set."""
    flag = "--" + option.replace("_", "-")
    parts = value if isinstance(value, Mapping) else {"": value}
    if lacking := [name for name, part in parts.items() if is_lacking(part)]:
        place = f"{flag} {' and '.join(lacking)}".strip()
        pairs = " ".join(f"{name}=VALUE" if name else "VALUE" for name in lacking)
        text = json.dumps(dict.fromkeys(lacking, "VALUE")) if lacking[1:] else pairs  # a variable holds only one pair
        raise UsageError(
            f"{place} held a secret, which is never saved, nor sent without a --key. Give it again, as "
            f"{flag} {pairs} (`{option}=` in Python) or as the variable ACTORLEARNER_{option.upper()}='{text}'. "
            "A run that has {env:NAME} in the secret's place reads it from the variable NAME."
        )
    for name, part in parts.items():
        place = f"{flag} {name}".strip()
        for variable in variables_in(part):
            if variable not in os.environ:
                raise UsageError(f"{place} names the environment variable {variable}, which is not set here. Set it.")


def filled(value: object, option: str) -> Any:
    """Returns an option's value as the user's code is to get it: with the text of each variable that it names."""
    require(value, option)
    for name in variables_in(value):
        conceal(os.environ[name], f"{{env:{name}}}")
    result = _mapped(value, lambda text: VARIABLE.sub(lambda found: os.environ[found[1]], text))
    _replaced(result, option, _conceal)
    return result


def restored(saved: object, given: object) -> object:
    """Returns a saved value in which each part that lacks a secret is replaced by that part of `given`."""
    if not is_lacking(saved):
        return saved
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        return {name: given.get(name, part) if is_lacking(part) else part for name, part in saved.items()}
    return given


def _conceal(secret: object) -> None:
    for text in [str(secret)] if isinstance(secret, int) else _texts(secret):
        conceal(text, HIDDEN)


def _replaced(value: object, name: str, replace: Callable[[object], object]) -> object:
    if _is_secret(name, value):
        return replace(value)
    if isinstance(value, str):
        return _replaced_in_text(value, replace)
    if isinstance(value, Mapping):
        if value.keys() == {"<items>"}:
            return {"<items>": [[key, _replaced(item, str(key), replace)] for key, item in value["<items>"]]}
        if value.keys() in (*_TAGS_OF_NAMES, {"<array>"}):
            return value
        return {key: _replaced(item, str(key), replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        flags = ["", *(each if isinstance(each, str) and re.fullmatch(r"--[\w-]+", each) else "" for each in value)]
        return [_replaced(item, flag, replace) for item, flag in zip(value, flags, strict=False)]
    return value


def _is_secret(name: str, value: object) -> bool:
    words = _words(name)
    if not _SECRET_NAME.search(words) or _HARMLESS.search(words):
        return False
    is_password = bool(_PASSWORD_NAME.search(words))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return is_password or abs(value) >= _LEAST_SECRET_NUMBER
    if (isinstance(value, Mapping) and value.keys() in _TAGS_OF_NAMES) or variables_in(value):
        return False
    texts = [text for text in _texts(value) if text and not text.startswith((imports.UNIMPORTABLE, "--"))]
    return any(is_password or not _PLAIN_WORD.fullmatch(text) for text in texts)


def _replaced_in_text(text: str, replace: Callable[[object], object]) -> str:
    places = [found for pattern in _IN_TEXT for found in pattern.finditer(text)]
    for found in _PAIR.finditer(text):
        name = found["name"]
        value = found["value"].strip("\"'")
        in_query = text[: found.start()].endswith(("?", "&")) and _SECRET_IN_A_QUERY.search(_words(name))
        is_pair = found["spaced"] is None or name.startswith("--")
        if is_pair and (in_query or _is_secret(name, int(value) if re.fullmatch(r"\d{1,18}", value) else value)):
            places.append(found)
    result = ""
    done = 0
    for start, end in sorted(found.span("value") for found in places if not VARIABLE.search(found["value"])):
        if start >= done:
            quoted = text[start] in "\"'" and text[end - 1] == text[start]
            result += f"{text[done : start + quoted]}{replace(text[start + quoted : end - quoted])}"
            end -= quoted
        done = max(done, end)
    return result + text[done:]


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _texts(item)


def _mapped(value: object, change: Callable[[str], str]) -> object:
    """Changes the texts that name a variable. All else stays the same object, which its owner may share with an env."""
    if not variables_in(value):
        return value
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(item, change) for item in value)
    return value
