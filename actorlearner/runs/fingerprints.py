"""Tells apart the objects that have no import path, such as lambdas, which all have the same name in config.toml."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np

from actorlearner.config import imports
from actorlearner.config.plain_data import plain


def fingerprints(options: Mapping[str, object]) -> dict[str, str]:
    """Returns a digest for each option that holds such an object. It is the same in any process, for any seed."""
    found = {}
    for name, value in options.items():
        if imports.UNIMPORTABLE in str(plain({name: value})):
            with suppress(Exception):  # it looks into the user's objects, and a run can do without it
                found[name] = _digest(value, {})[:8]
    return found


def _digest(thing: object, seen: dict[int, tuple[str, object]]) -> str:
    """Hashes an object's code and the values that it uses, without addresses or line numbers."""
    if isinstance(thing, ModuleType):
        return thing.__name__
    if isinstance(thing, type | FunctionType) and not (name := imports.name_of(thing)).startswith(imports.UNIMPORTABLE):
        return name
    if id(thing) not in seen:
        seen[id(thing)] = ("cycle", thing)  # holding the object keeps its id from being used again
        if (parts := _contents(thing)) is None:
            texts = [re.sub(r"(?i) at 0x[0-9a-f]+", "", repr(thing))]
        else:
            texts = [_digest(part, seen) for part in parts]
        text = ascii(sorted(texts) if isinstance(thing, set | frozenset) else texts)
        seen[id(thing)] = (hashlib.sha256(text.encode()).hexdigest(), thing)
    return seen[id(thing)][0]


def _contents(thing: object) -> Iterable[object] | None:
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
    if hasattr(thing, "__array__"):  # the repr of an array or a data frame leaves out the middle
        array = np.asarray(thing)
        return array.shape, array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
    has_no_repr = type(thing).__repr__ is object.__repr__
    return (type(thing), vars(thing)) if has_no_repr and hasattr(thing, "__dict__") else None


def _variables(function: FunctionType) -> Iterator[object]:
    """Yields the values of the enclosing and global variables that a function names."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield from (function.__globals__[name] for name in code.co_names if name in function.__globals__)
