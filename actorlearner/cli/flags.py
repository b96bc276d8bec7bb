"""Makes flags from the config's classes. Their values stay text here: `config.values` reads them, as it does files."""

import argparse
import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from actorlearner.config import loading, secrets, values
from actorlearner.config.option import Option
from actorlearner.config.scenarios import Scenarios
from actorlearner.config.schema import OPTIONS, SECTIONS, flag, names_where, options_of
from actorlearner.errors import UsageError, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # its own takes -1e3 for a flag

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = self._tidied(args)
        others = None
        if self.get_default("algorithm_options") is not None:
            words = self._with_help_chosen(words)
            words, others = self._without_algorithm_options(words)
        arguments, rest = self.parse_known_args(words, namespace)
        if others:
            arguments.algorithm_options = others
        unknown = [word.partition("=")[0] for word in rest if word.startswith("--")]
        loading.refuse([f"unknown option {word}.{suggestion(word, self._option_string_actions)}" for word in unknown])
        if rest:
            self.error(f"did not expect {secrets.hidden(' '.join(rest))}")
        return arguments

    def _tidied(self, words: Sequence[str]) -> list[str]:
        """Takes `--envs_per_actor` for `--envs-per-actor`, and `--fast false` for `--no-fast`."""
        switches = {flag(action.dest) for action in self._actions if action.dest in OPTIONS and action.nargs == 0}
        tidied: list[str] = []
        for word in words:
            parts = [word]
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                name = name.lower().replace("_", "-")
                parts = [name, value] if equals and name in switches else [name + equals + value]
            for part in parts:
                if not (tidied and tidied[-1] in switches and part.lower() in values.BOOLEANS):
                    tidied.append(part)
                elif not values.BOOLEANS[part.lower()]:
                    tidied[-1] = f"--no-{tidied[-1][2:]}"
        return tidied

    def _with_help_chosen(self, words: list[str]) -> list[str]:
        """Hides the rarer options from the help, unless all are asked for."""
        for name in () if "--help-all" in words else names_where(lambda each: not each.common):
            self._option_string_actions[flag(name)].help = argparse.SUPPRESS
        return ["--help" if word == "--help-all" else word for word in words]

    def _without_algorithm_options(self, words: list[str]) -> tuple[list[str], dict[str, object]]:
        """Takes out the flags that only an algorithm may know, which are read once torch has been imported."""
        known: list[str] = []
        others: dict[str, list[str]] = {}
        taking = known
        for word in words:
            name, *value = word.split("=", 1)
            if name in ("--", *self._option_string_actions):
                taking = known
            elif word.startswith("--"):
                others.pop(name[2:], None)  # the last of --x and --no-x wins
                others[name[2:]] = value
                taking = known if value else value
                continue
            taking.append(word)
        algo = known[known.index("--algo") + 1] if "--algo" in known[:-1] else None
        if algo and {"-h", "--help"} & set(known):
            from actorlearner.algorithms import registry

            kind = registry.find(algo)
            _add_flags(self, kind.__name__, registry.own_options(kind).values())
        for name, taken in others.items():
            if _ends_with_the_source(name, taken, algo):
                known.insert(0, taken.pop())
        return known, {name: taken if taken[1:] else taken[0] if taken else True for name, taken in others.items()}

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _ends_with_the_source(name: str, words: list[str], algo: str | None) -> bool:
    """Says whether the words after an algorithm's flag end with a preset or TOML file that is not its value."""
    if not words or not (words[-1].lower() in loading.preset_names() or words[-1].endswith(".toml")):
        return False  # so that torch is not imported yet
    from actorlearner.algorithms import registry

    entry = registry.all_options(registry.find(algo or registry.AUTO)).get(name.replace("-", "_"))
    return len(words) > 1 or (entry.type is bool if entry else name.startswith("no-"))


def add_options(parser: argparse.ArgumentParser, only: Collection[str] = OPTIONS) -> None:
    if only is OPTIONS:
        parser.set_defaults(algorithm_options={})
        parser.add_argument("--help-all", action="help", help=f"show all {len(OPTIONS)} options, not only the common")
    for kind in SECTIONS:
        if entries := [entry for entry in options_of(kind).values() if entry.name in only]:
            _add_flags(parser, kind.__doc__, entries)


def _add_flags(parser: argparse.ArgumentParser, title: str, entries: Iterable[Option]) -> None:
    group = parser.add_argument_group(title)
    for entry in entries:
        settings: dict[str, Any] = {"metavar": placeholder(entry)}
        if entry.type is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif get_origin(entry.type) in (tuple, dict):
            settings |= {"nargs": "*", "action": "store" if entry.name == "hidden" else "extend"}
        text = f"{entry.help} [{shown}]" if (shown := shown_default(entry)) else entry.help
        group.add_argument(flag(entry.name), help=text.replace("%", "%%"), default=argparse.SUPPRESS, **settings)


def options_in(arguments: argparse.Namespace) -> dict[str, object]:
    known = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    return known | getattr(arguments, "algorithm_options", {})


def placeholder(entry: Option) -> str:
    kind = entry.bare_type
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    kind = get_args(kind)[0] if get_origin(kind) is tuple else get_origin(kind) or kind
    return {int: "N", float: "X", dict: "KEY=VALUE", bool: "", Scenarios: "FILE"}.get(kind, "NAME")


def shown_default(entry: Option) -> str:
    if entry.default in (None, (), {}) or "Default:" in entry.help:
        return ""
    if isinstance(entry.default, bool):
        return "on" if entry.default else "off"
    return " ".join(map(str, entry.default)) if isinstance(entry.default, tuple) else str(entry.default)


def positive(text: str) -> object:
    return _parsed(Option(None, "", "count", int, least=1), text)


def seconds(text: str) -> object:
    """Reads a flag's length of time, which is above 0. `inf` sets no limit."""
    return math.inf if text == "inf" else _parsed(Option(None, "", "limit_seconds", float, above=0), text)


def _parsed(entry: Option, text: str) -> object:
    try:
        return values.parse(entry, text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
