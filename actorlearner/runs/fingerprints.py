"""Tells apart the objects that have no import path, such as lambdas, which all have the same name in config.toml."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from actorlearner import imports
from actorlearner.config.schema import plain

_DEPTH = 12


def fingerprints(options: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest for each option that holds such an object. It is the same in any process, for any seed."""
    unnamed = {name: value for name, value in options.items() if imports.UNIMPORTABLE in str(plain({name: value}))}
    return {
        name: hashlib.sha256(ascii(_contents(value, ())).encode()).hexdigest()[:8] for name, value in unnamed.items()
    }


def _contents(thing: Any, parents: tuple[int, ...]) -> Any:
    """Returns an object's code and the values that it uses, as nested lists with no addresses or line numbers."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, type | FunctionType) and not (name := imports.name_of(thing)).startswith(imports.UNIMPORTABLE):
        return name
    if id(thing) in parents or len(parents) > _DEPTH:
        return None
    if (parts := _parts(thing)) is None:
        return re.sub(r"(?i) at 0x[0-9a-f]+", "", repr(thing))
    found = [_contents(part, (*parents, id(thing))) for part in parts]
    return sorted(found, key=ascii) if isinstance(thing, set | frozenset) else found


def _parts(thing: Any) -> Any:
    match thing:
        case CodeType():
            return thing.co_code, thing.co_consts, thing.co_names
        case FunctionType():
            return thing.__code__, thing.__defaults__, thing.__kwdefaults__, *_variables(thing)
        case type():
            members = {name: each for name, each in vars(thing).items() if callable(each) or not name.startswith("__")}
            return thing.__bases__, members
        case partial():
            return thing.func, thing.args, thing.keywords
        case MethodType():
            return thing.__func__, thing.__self__
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property():
            return [thing.fget]
        case Mapping():
            return list(thing.items())
        case list() | tuple() | set() | frozenset():
            return thing
    if hasattr(thing, "shape") and hasattr(thing, "tolist"):  # an array, whose repr leaves out the middle
        return [hashlib.sha256(repr(thing.tolist()).encode()).digest()]
    return (
        (type(thing), vars(thing)) if type(thing).__repr__ is object.__repr__ and hasattr(thing, "__dict__") else None
    )


def _variables(function: FunctionType) -> Iterator[Any]:
    """Yields the values of the enclosing and global variables that a function names."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)
