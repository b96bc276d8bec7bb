"""Collects the statements of one C function, with the constants and the helpers that they use."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from actorlearner.data.spaces.conversion import as_array

BLOCK = 16  # floats, which `dense` in helpers.c computes at once
DTYPES: dict[str, np.dtype] = {
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "int": np.dtype(np.intc),
    "unsigned char": np.dtype(np.uint8),
}


class Vector(NamedTuple):
    """Stands for floats in C. As text it is the expression that points to them."""

    pointer: str
    size: int

    def __str__(self) -> str:
        return self.pointer


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.stack_bytes = 0
        self._constants: dict[str, str] = {}  # the name of each, by its declaration with @ for that
        self._numbers = count(1)
        self._depth = 1

    def add(self, *lines: str) -> None:
        self.lines += [f"{'    ' * self._depth}{line}".rstrip() for line in lines]

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.add(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def loop(self, size: int | str, statement: str) -> None:
        self.add(f"for (int i = 0; i < {size}; i++) {statement}")

    def name(self, word: str) -> str:
        return f"{word}{next(self._numbers)}"

    def array(self, word: str, size: int, kind: str = "float", zeroed: bool = False) -> Vector:
        """Declares an array on the stack."""
        self.stack_bytes += size * DTYPES[kind].itemsize
        self.add(f"{kind} {(name := self.name(word))}[{size}]{' = {0}' * zeroed};")
        return Vector(name, size)

    def constant(self, word: str, values: ArrayLike, kind: str = "float") -> str:
        """Returns the name of an array of constants."""
        flat = as_array(values).ravel()
        rows = (", ".join(literal(x, kind) for x in flat[start : start + 8]) for start in range(0, len(flat), 8))
        declaration = f"static const {kind} @[{len(flat)}] = {{\n    " + ",\n    ".join(rows) + "\n};"
        return self._constants.get(declaration) or self._constants.setdefault(declaration, self.name(word))

    def each(self, word: str, values: ArrayLike, kind: str = "float", index: str = "i") -> str:
        """Returns an expression for the entry at `index`, which is a plain number if all entries are the same."""
        flat = as_array(values).ravel()
        return literal(flat[0], kind) if (flat == flat[0]).all() else f"{self.constant(word, flat, kind)}[{index}]"

    def joined(self, parts: list[Vector]) -> Vector:
        if len(parts) == 1:
            return parts[0]
        whole, start = self.array("x", sum(part.size for part in parts)), 0
        for part in parts:
            self.add(f"copy({part}, {part.size}, {offset(whole, start)});")
            start += part.size
        return whole

    def preamble(self) -> str:
        """Returns the helpers that are called, since a compiler would warn of others, and then the constants."""
        used, text = list[str](), "\n".join(self.lines)
        for helper in reversed(files(__package__).joinpath("helpers.c").read_text().strip().split("\n\n")):
            name = re.findall(r"^static [\w ]+ (\w+)\(", helper, re.MULTILINE)[0]
            if re.search(rf"\b{name}\(", text):
                used.insert(0, helper)
                text += helper
        return "\n\n".join([*used, *(each.replace("@", name) for each, name in self._constants.items())])


def offset(pointer: object, start: int) -> str:
    return f"{pointer} + {start}" if start else str(pointer)


def literal(value: float, kind: str = "float") -> str:
    """Returns the shortest text that C reads as this value of a type."""
    with np.errstate(over="ignore"):
        text = str(np.array(value, DTYPES[kind])[()])
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    return special.get(text, text + "f" * (kind == "float"))


def comment(*paragraphs: str) -> str:
    """Returns a comment that nothing in the text can end. A paragraph's later lines are indented as its first is."""
    lines = []
    for text in paragraphs:
        text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
        text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", r"\\", text)  # ?? could begin a trigraph
        indent = " " * 2 * (len(text) - len(text.lstrip()))
        lines += textwrap.wrap(text, 116, subsequent_indent=indent, break_long_words=False) or [""]
    return "/* " + "\n".join(f" * {line}".rstrip() for line in lines)[3:] + " */"


def identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))
