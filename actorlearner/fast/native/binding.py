"""Calls the kernels through ctypes, which releases the GIL.

The structs and constants are read from kernels.h, and every array is checked against the type and shape declared
there. So a new kernel needs no code here.
"""

import ctypes
import logging
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from actorlearner.fast.native import build

log = logging.getLogger(__name__)
AllReduce = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool)

_FIELD = re.compile(r" *(const )?(\w+) (\*?)(\w+); *(?:// (?:\[(.+?)\]( or NULL)?)?.*)?")
_ERRORS: dict[str, Callable[[], Exception]] = {
    "NO_MEMORY": MemoryError,
    "BAD_SHAPE": lambda: ValueError("the shapes that the native kernels were given do not fit each other."),
    "BAD_ACTION": lambda: ValueError("an action lies outside the action space."),
    "BAD_INDEX": lambda: ValueError("an index lies outside the batch."),
    "INTERRUPTED": lambda: InterruptedError("a sum over the ranks failed."),
}


class Pointer(NamedTuple):
    """What kernels.h declares of a field that points to an array."""

    element: Any  # a NumPy dtype, or a Struct class
    optional: bool
    written: bool


class Struct(ctypes.Structure):
    """A struct of kernels.h. It keeps its arrays alive, and is not changed once it is made."""

    arrays: ClassVar[dict[str, Pointer]]
    shapes: ClassVar[CodeType]  # gives the shape of each pointer's array
    names: ClassVar[frozenset[str]]

    def __init__(self, **fields: Any) -> None:
        """Takes every field by name: NumPy arrays or lists of structs for pointers, and None for NULL."""
        if fields.keys() != self.names:
            raise TypeError(f"{type(self).__name__} and its arguments differ in {sorted(fields.keys() ^ self.names)}.")
        self.given = fields
        self._kept: list[Any] = []
        shapes = eval(self.shapes, CONSTANTS, fields)
        addresses = map(self._address, self.arrays, self.arrays.values(), shapes)
        super().__init__(**fields | dict(zip(self.arrays, addresses, strict=True)))

    def _address(self, name: str, pointer: Pointer, shape: tuple[int, ...]) -> int | None:
        value = self.given[name]
        if value is None and pointer.optional:
            return None
        if isinstance(value, list) and (len(value),) == shape:
            array = (pointer.element * len(value))(*value)
            self._kept.append(array)
            return ctypes.addressof(array)
        if isinstance(value, np.ndarray) and value.dtype == pointer.element and value.shape == shape:
            flags = value.flags
            if flags.c_contiguous and flags.aligned and (flags.writeable or not pointer.written):
                return value.ctypes.data
        found = f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise ValueError(f"{type(self).__name__}.{name} must be contiguous {pointer.element} {shape}, but is {found}.")


def _read_constants(header: str) -> dict[str, Any]:
    enums = re.findall(r"enum \w+ {(.+?)}", header, re.DOTALL)
    return {name: number for names in enums for number, name in enumerate(re.findall(r"\w+", names))}


def _read_structs(header: str) -> dict[str, Any]:
    types: dict[str, Any] = {name: getattr(ctypes, f"c_{name}") for name in ("bool", "int", "float", "double")}
    types |= {f"{name}_t": getattr(ctypes, f"c_{name}") for name in ("uint8", "int32", "int64", "uint64")}
    types |= {"Size": ctypes.c_int64, "AllReduce": AllReduce}
    for body, struct in re.findall(r"typedef struct {\n(.+?)\n} (\w+);", header, re.DOTALL):
        fields, pointers, shapes = {}, {}, []
        for line in body.splitlines():
            if not (match := _FIELD.fullmatch(line)):
                raise ValueError(f"kernels.h: {line.strip()!r} is not one field.")
            const, kind, star, name, shape, optional = match.groups()
            fields[name] = ctypes.c_void_p if star else types[kind]
            if star:
                element = types[kind] if issubclass(types[kind], Struct) else np.dtype(types[kind])
                pointers[name] = Pointer(element, bool(optional), not const)
                shapes.append(f"({shape},)")
        members: dict[str, object] = {"_fields_": list(fields.items()), "arrays": pointers, "names": frozenset(fields)}
        members["shapes"] = compile(f"[{', '.join(shapes)}]", struct, "eval")
        types[struct] = type(struct, (Struct,), members)
    return types


_HEADER = (build.SOURCES / "kernels.h").read_text(encoding="utf-8")
CONSTANTS = _read_constants(_HEADER)
STRUCTS = _read_structs(_HEADER)
_FUNCTIONS = {struct: name for name, struct in re.findall(r"^int (\w+)\(const (\w+) \*call\);", _HEADER, re.MULTILINE)}


def array_at(address: int, count: int, doubles: bool) -> np.ndarray:
    """Returns a view of the numbers that an `AllReduce` is given."""
    kind: Any = ctypes.c_double if doubles else ctypes.c_float
    return np.ctypeslib.as_array((kind * count).from_address(address))


class Kernels:
    """One build of the library."""

    def __init__(self, library: Path, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        loaded = ctypes.CDLL(str(library))
        self._functions: dict[type, Callable] = {STRUCTS[kind]: loaded[name] for kind, name in _FUNCTIONS.items()}

    def run(self, call: Struct) -> None:
        """Runs the kernel that takes this kind of struct."""
        if status := self._functions[type(call)](ctypes.byref(call)):
            raise next(error for name, error in _ERRORS.items() if CONSTANTS[name] == status)()


def instruction_sets() -> list[str]:
    """Returns those that this CPU has, slowest first. Like torch, it obeys ATEN_CPU_CAPABILITY."""
    names, best = list(build.INSTRUCTION_SETS), torch.backends.cpu.get_cpu_capability().lower()
    return names[: names.index(best) + 1] if best in names else names[:1]


@cache
def load() -> Kernels | str:
    """Returns the fastest kernels for this CPU, or why there are none. Sources that have changed are compiled first."""
    best = instruction_sets()[-1]
    try:
        is_new = not (build.SOURCES / build.library_name(best)).exists()
        kernels = Kernels(build.build(best), best)
    except (build.BuildError, OSError) as error:
        return f"the native kernels are not built: {error}"
    if is_new:
        log.info(f"compiled the native kernels into {build.SOURCES}")
    return kernels
