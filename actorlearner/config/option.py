"""Defines what is known of an option. Code that treats some options apart asks their declarations, and has no list."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NewType, get_args

# A name or an import path; from Python, the object itself.
Reference = NewType("Reference", object)
SCORING = "evaluations or a final test, except in `eval`"
Spelling = Callable[[str], str]  # writes an option's name as the user gave it: as a flag, a variable or a key


@dataclass(frozen=True)
class Option:
    default: object
    help: str
    name: str = ""
    type: Any = None
    least: float | None = None
    above: float | None = None
    most: float | None = None
    common: bool = False  # `--help` shows it, and not only `--help-all`

    path: bool = False  # it may name a file or a run, which is saved by its whole path
    keywords_for: tuple[str, ...] | None = None  # it holds keyword arguments, for the code that these options name

    fixed: bool = False  # a resume cannot change it
    fixed_by_buffer: bool = False  # nor this, if the replay buffer was saved
    inherited: bool = False  # a warm start takes it over
    one_start: bool = False  # a resume does not take it over

    task: bool = False  # beside the env and its keywords, it makes the task what it is, and so voids earlier scores
    incidental: bool = False  # it changes neither what a run learns nor how fast, and so tells no runs apart
    in_trials: bool = True  # it ends no trial early and leaves no files: `tune` keeps it, and `search` may vary it
    for_actors: bool = False  # the code that it names or is for runs in the actors, even under central inference

    needs: str | None = None  # to have an effect, in the words of the warning; `combinations` says what holds
    with_tensor_envs: bool = True  # or else they refuse any value but the default
    with_games: bool = True  # likewise

    @property
    def time(self) -> bool:
        """Says whether it is in seconds, and so may be given with a unit. Or else "5m" is five million."""
        return self.name.endswith(("_seconds", "_timeout"))

    @property
    def names_code(self) -> bool:
        """Says whether its value, or each of its entries, may name code to import."""
        return Reference in (self.type, *get_args(self.type))

    @property
    def bare_type(self) -> Any:
        """Returns the type without `| None`."""
        return get_args(self.type)[0] if type(None) in get_args(self.type) else self.type


def option(default: object, help: str, **facts: Any) -> Any:
    """Declares an option as a dataclass's field. `facts` are those of `Option`, such as least, above and most."""
    metadata = {"default": default, "help": help, **facts}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def default_values(table: Mapping[str, Option]) -> dict[str, object]:
    return {name: copy(entry.default) for name, entry in table.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
