"""Resolves the import paths by which a config names the user's envs, networks and algorithms."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import cloudpickle

from actorlearner.errors import MissingExtra, UsageError, suggestion

# Stands in saved configs for an object that cannot be imported, such as a class in a notebook.
UNIMPORTABLE = "<object> "
_files: dict[str, Path] = {}  # by module name, those that were imported by their path


def is_plain_name(reference: object) -> TypeGuard[str]:
    """Says whether a reference is a built-in's name or the path of a run, as `adam` and `runs/a` are.

    Anything else refers to the user's code, and is for `load`: an import path, an object, or an object's placeholder.
    """
    if not isinstance(reference, str) or reference.startswith(UNIMPORTABLE):
        return False
    _, colon, name = reference.rpartition(":")
    return not colon or not all(map(str.isidentifier, name.split("."))) or os.path.exists(reference)


def short_name(reference: object) -> str:
    """Returns the name of what a reference refers to, without its module or file."""
    return name_of(reference).removeprefix(UNIMPORTABLE).rpartition(":")[2]


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Refuses to go on unless these top-level modules, which an extra of ours installs, can be imported."""
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingExtra(f"{needed_by} needs the `{extra}` extra: in the checkout, pip install '.[{extra}]'.")


def load(reference: object, option: str) -> Any:
    """Returns the object behind `module:name` or `path/file.py:name`. Anything but a string is returned as it is."""
    if not isinstance(reference, str):
        return reference
    if reference.startswith(UNIMPORTABLE):
        raise UsageError(
            f"the {option} {reference.removeprefix(UNIMPORTABLE)} was defined on the spot and cannot be imported. "
            f"From Python, pass it again as `{option}=...`. For a command, move it to a module and give "
            f"--{option.replace('_', '-')} module:name."
        )
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise UsageError(f"{option} {reference!r} is not an import path. Write module:name or path/file.py:name.")
    found: object = import_source(where, option)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{option} {reference!r}: {where} has no {name!r}.{suggestion(part, dir(found))}")
        found = getattr(found, part)
    return found


def import_source(where: str, option: str) -> ModuleType:
    """Imports a module by its name or by the path of its file."""
    if where.endswith(".py"):
        return _import_file(Path(where).expanduser().resolve(), option)
    try:
        return importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and one of its own imports failed
        raise UsageError(
            f"{option}: there is no module {where!r}. Install it, run from its folder, or write path/file.py:name."
        ) from None


def _import_file(path: Path, option: str) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{option}: there is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    name = _module_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # a child process may not be able to import it
        _files[name] = path
    return sys.modules[name]


@cache
def _module_name(path: Path) -> str:
    """Returns the file's own name if that imports it, so that the processes which its code spawns can import it too."""
    with suppress(ValueError, ImportError):
        found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
        if found and found.origin and Path(found.origin).resolve() == path:
            return path.stem
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def name_of(thing: object) -> str:
    """Returns the import path of a class or function, or a marked placeholder where it has none."""
    if isinstance(thing, str):
        return thing
    module = getattr(thing, "__module__", None)
    name = getattr(thing, "__qualname__", type(thing).__qualname__)
    if module and module not in ("__main__", "__mp_main__") and getattr(sys.modules.get(module), name, None) is thing:
        return f"{_files.get(module, module)}:{name}"
    return UNIMPORTABLE + name


def signature(function: Callable[..., object]) -> inspect.Signature:
    """Returns a callable's signature even if its annotations name what is imported for type checkers alone."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of a callable, or none if it has no signature."""
    try:
        return signature(function).parameters
    except (TypeError, ValueError):
        return {}
