"""Gathers the options that the user set: in a preset or file, in the environment, and as flags or keywords."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from actorlearner.config import keywords, sb3_names, secrets, toml, values
from actorlearner.config.option import Option, Spelling
from actorlearner.config.plain_data import packed, plain
from actorlearner.config.schema import KEYWORD_OPTIONS, OPTIONS, flag
from actorlearner.errors import UsageError, suggestion

PREFIX = "ACTORLEARNER_"
PRESETS = Path(__file__).parent / "presets"
_TUNED = "tuned"  # a file's table of the options that hold only for the algorithm that it names
# The config.toml of a run from before checkpoint format 3 has this. It is read, and no run keeps it.
_RETIRED = {"input_rules": Option(2, "", "input_rules", Literal[1, 2])}
# The keyword options with secrets that this process has trained with, by their `_purpose`. None if there were several.
_trained_with: dict[str, object] = {}


@dataclass(frozen=True)
class Unparsed:
    """Holds the value of an option that only an algorithm may know, and how to name it in a message."""

    key: str
    value: object
    spell: Spelling
    place: Callable[[str], str]


def gather(
    source: str | os.PathLike[str] | None,
    overrides: Mapping[str, object],
    as_flags: bool = False,
    problems: list[str] | None = None,
) -> dict[str, Any]:
    """Merges overrides over the environment over the source. Problems are raised, unless a list is given for them."""
    if not isinstance(source, str | os.PathLike | None):
        raise UsageError("the first argument names a preset or a TOML file. Give an env by keyword, as in env=MyEnv.")
    found: list[str] = [] if problems is None else problems
    raw, place = toml.read(_find(source)) if source is not None else ({}, str)
    tuned = {}
    if isinstance(table := raw.get(_TUNED), dict):
        tuned = parse_all(table, found, str, place)
        del raw[_TUNED]
    options = parse_all(raw, found, str, place)
    own_algo = options.get("algo")
    variables = {name.removeprefix(PREFIX): text for name, text in os.environ.items() if name.startswith(PREFIX)}
    for layer, spell in ((variables, lambda name: PREFIX + name.upper()), (overrides, flag if as_flags else str)):
        later = parse_all(layer, found, spell)
        later |= {name: _with_secrets_of_both(options[name], later[name]) for name in later.keys() & options.keys()}
        # Order matters, since a switch that is still unparsed may stand in both of its forms.
        options = {name: value for name, value in options.items() if name not in later} | later
    refuse(found if problems is None else [])
    return tuned | options if options.get("algo") == own_algo else options


def _with_secrets_of_both(earlier: object, later: object) -> object:
    """Returns the later value of an option, unless one of the two lacks secrets which the other is there to give."""
    if secrets.is_lacking(later.value if isinstance(later, Unparsed) else later):
        return secrets.restored(later, earlier) if isinstance(later, dict) else earlier
    if isinstance(earlier, dict) and isinstance(later, dict) and secrets.is_lacking(earlier):
        return keywords.updated(earlier, later)
    return later


def restore(saved: Mapping[str, object]) -> dict[str, Any]:
    """Parses options from a checkpoint or a learner.

    A secret that one lacks comes from the option's variable, or else from a like run that this process has trained.
    """
    problems: list[str] = []
    options = parse_all(saved, problems, str)
    for name in [name for name in KEYWORD_OPTIONS if secrets.is_lacking(options.get(name))]:
        if (variable := PREFIX + name.upper()) in os.environ:
            known = parse_all({name: os.environ[variable]}, problems, lambda name: PREFIX + name.upper()).get(name)
        else:
            known = _trained_with.get(_purpose(saved, name))
        options[name] = secrets.restored(options[name], known) if known else options[name]
    refuse(problems)
    return options


def remember_secrets(options: Mapping[str, object]) -> None:
    """Lets the process that has trained a run evaluate, load and resume it without being given its secrets again."""
    for name in options_with_secrets({name: options[name] for name in KEYWORD_OPTIONS}):
        earlier = _trained_with.setdefault(purpose := _purpose(options, name), options[name])
        if packed({name: earlier}) != packed({name: options[name]}):
            _trained_with[purpose] = None


def options_with_secrets(options: Mapping[str, object]) -> dict[str, object]:
    """Returns those of the options from which `plain` takes a secret out."""
    hidden = plain(options)
    whole = packed(options)
    return {name: options[name] for name in options if secrets.is_lacking(hidden[name]) and hidden[name] != whole[name]}


def _purpose(options: Mapping[str, object], name: str) -> str:
    """Returns all that is saved of where an option's secrets go: the code, and its other keywords."""
    names = (name, *(OPTIONS[name].keywords_for or ()), *(["env"] if name == "eval_env_kwargs" else []))
    return repr(plain({each: options.get(each) for each in names}))


def parse_all(
    raw: Mapping[str, object],
    problems: list[str],
    spell: Spelling,
    place: Callable[[str], str] = lambda key: "",
    table: Mapping[str, Option] | None = None,
) -> dict[str, Any]:
    """Parses the options in `table`. Without one it parses those that every run has, and leaves the rest `Unparsed`."""
    options: dict[str, object] = {}
    known = table or OPTIONS
    for key, value in raw.items():
        value = value.value if isinstance(value, Unparsed) else value
        name = key.strip().lower().replace("-", "_")
        negated = name not in known and getattr(known.get(name.removeprefix("no_")), "type", None) is bool
        name = name.removeprefix("no_") if negated else name
        if name in options:
            problems.append(f"{place(key)}{spell(name)} is given twice, in two spellings. Keep one.")
        elif name in known:
            try:
                parsed = values.parse(known[name], value)
                options[name] = not parsed if negated else parsed
            except ValueError as error:
                # The flags of an algorithm take all the words that follow them.
                took_source = (
                    spell is flag and name not in OPTIONS and (known[name].type is bool or type(value) is list)
                )
                problems.append(f"{place(key)}{spell(name)} {error}" + " Name a preset or file first." * took_source)
        elif table is None:
            options[name] = Unparsed(key, value, spell, place)
        else:
            hint = sb3_names.hint(name, spell) or suggestion(name, known, spell)
            if isinstance(value, Mapping) and not hint:
                hint = " Options are top-level keys: remove the heading."
            problems.append(f"{place(key)}unknown option {spell(key)}.{hint}")
    return options


def parse_rest(
    given: Mapping[str, object], table: Mapping[str, Option], problems: list[str] | None = None
) -> dict[str, Any]:
    """Parses what was left `Unparsed`, given the algorithms' options."""
    found: list[str] = [] if problems is None else problems
    options = {name: value for name, value in given.items() if not isinstance(value, Unparsed)}
    for each in (value for value in given.values() if isinstance(value, Unparsed)):
        options |= parse_all({each.key: each.value}, found, each.spell, each.place, {**OPTIONS, **_RETIRED, **table})
    refuse(found if problems is None else [])
    return options


def refuse(problems: list[str]) -> None:
    if problems:
        raise UsageError(problems[0] if len(problems) == 1 else "\n  ".join([f"{len(problems)} problems:", *problems]))


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def _find(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if str(source).lower() in preset_names():
        return PRESETS / f"{str(source).lower()}.toml"
    if str(source) in sb3_names.POLICIES:
        raise UsageError(sb3_names.NO_POLICY.format(source))
    hint = suggestion(str(source), preset_names()) or " `actorlearner presets` lists them; name an env with --env."
    raise UsageError(f"{str(source)!r} is neither a file nor a preset.{hint}")
