"""Names and describes the arguments of the C function, and writes its header."""

import math
from dataclasses import dataclass
from itertools import count

from actorlearner.tools.export.c.code import comment, identifier

FIRST_LINE = "A policy that actorlearner has exported. Export it again rather than edit this file."
ERRORS = {
    "NOT_A_NUMBER": "an input or the state holds NaN, or an infinity that its bounds do not allow",
    "OUTSIDE": "a category, an agent or a count lies outside its range",
    "NOTHING_LEGAL": "the action mask allows nothing",
}


@dataclass(frozen=True)
class Argument:
    name: str
    kind: str  # the C type of its values
    shape: tuple[int, ...] | None  # of the array that it points to, or of one row of that. None is a plain value
    meaning: str
    is_written: bool = False
    rows: "Argument | None" = None  # that says how many rows there are, if that varies

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    @property
    def declaration(self) -> str:
        if self.shape is None:
            return f"{self.kind} {self}"
        return f"{'const ' * (not self.is_written)}{self.kind} *{self}"

    @property
    def description(self) -> str:
        sides = [*([self.rows] if self.rows else []), *(self.shape or [1] * (self.shape is not None))]
        return f"  {self.kind} {self}{''.join(f'[{side}]' for side in sides)}: {self.meaning}"


class Signature:
    """Holds the arguments in their order: the inputs, the state and the outputs."""

    def __init__(self, stem: str) -> None:
        name = identifier(stem)
        self.prefix = name if name[:1].isalpha() else identifier(f"policy_{name}")
        self.arguments: list[Argument] = []
        self._taken = {"state"}

    def name(self, *words: object) -> str:
        """Returns a valid name that no other argument has, in any case."""
        plain = identifier("_".join(map(str, words))).lower()
        name = next(each for n in count(1) if (each := plain if n == 1 else f"{plain}_{n}") not in self._taken)
        self._taken.add(name)
        return name

    def add(self, argument: Argument) -> Argument:
        self.arguments += [argument, *([argument.rows] if argument.rows else [])]
        return argument

    def macro(self, name: str) -> str:
        return f"{self.prefix}_{name}".upper()

    @property
    def act(self) -> str:
        return f"int {self.prefix}_act({', '.join(each.declaration for each in self.arguments)})"

    @property
    def reset(self) -> str:
        return f"void {self.prefix}_reset(float *state)"

    def header(self, stack_bytes: int) -> str:
        arrays = [each for each in self.arguments if each.shape is not None]
        sizes = [f"#define {self.macro(each.name + '_row' * bool(each.rows))}_SIZE {each.size}" for each in arrays]
        codes = [f"#define {self.macro(name)} {code} {comment(ERRORS[name])}" for code, name in enumerate(ERRORS, 1)]
        about = comment(
            "Chooses an action, and returns 0. Otherwise it returns one of the codes above, and has written nothing.",
            f"Arrays are flat, with the last index moving fastest. It takes about {stack_bytes / 1e3 + 1:,.0f} kB of "
            "stack. Threads may call it at once, each with its own state.",
            "",
            *(each.description for each in self.arguments),
        )
        parts = [
            f"{comment(FIRST_LINE)}\n#ifndef {self.macro('H')}\n#define {self.macro('H')}",
            "\n".join(sizes),
            "\n".join(codes),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            f"{about}\n{self.act};",
            f"{comment('Forgets the past in a state. Call it before each episode but the first.')}\n{self.reset};",
            "#ifdef __cplusplus\n}\n#endif",
            "#endif\n",
        ]
        return "\n\n".join(parts)
