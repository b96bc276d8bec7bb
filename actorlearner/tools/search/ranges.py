"""Reads what a search varies: for each option a range, as in 1e-5..1e-2, or choices, as in none,gru."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from actorlearner.algorithms import registry
from actorlearner.config import loading
from actorlearner.config.option import Option
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import OPTIONS, Config, flag
from actorlearner.errors import UsageError

Texts = dict[str, str | list[str]]  # a range, or the choices
_WIDE = 5  # the ratio of a range's ends from which it is searched on a log scale


def as_texts(vary: Mapping[str, object]) -> Texts:
    texts: Texts = {}
    for key, values in vary.items():
        name = key.strip().lower().replace("-", "_")
        if isinstance(values, str):
            texts[name] = values if ".." in values and "," not in values else values.split(",")
        elif isinstance(values, list | tuple | range):
            texts[name] = [_text(each) for each in values]
        else:
            raise UsageError(f'vary gives {name} {values!r}. Give a range such as "1e-5..1e-2", or a list of choices.')
    return texts


def declared(config: Config, pinned: Collection[str]) -> Texts:
    """Returns what the run's algorithm declares to be worth varying, widened to hold the defaults."""
    kind = registry.find(config.algorithm.algo)
    wanted = {name: x for parent in reversed(kind.__mro__) for name, x in vars(parent).get("worth_varying", {}).items()}
    texts = as_texts({name: values for name, values in wanted.items() if name not in pinned})
    options = config.options()
    for name, values in texts.items():
        if isinstance(values, list):
            texts[name] = list(dict.fromkeys([*values, _text(options[name])]))
        elif options[name]:
            ends = [*(parsed({name: end}, config)[name] for end in values.split("..")), options[name]]
            texts[name] = f"{min(ends)}..{max(ends)}"
    if not texts:
        raise UsageError("all that is worth varying has been given. Name what to try with --vary.")
    return texts


def parse(texts: Texts, config: Config) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for name, values in texts.items():
        ends = [
            parsed({name: text}, config)[name] for text in (values.split("..") if isinstance(values, str) else values)
        ]
        entry = _table(config)[name]
        if not entry.in_trials or entry.task or name in ("env", "env_kwargs", "limit"):
            raise UsageError(f"trials with another {flag(name)} could not be compared, so a search cannot vary it.")
        if isinstance(values, list):
            found[name] = CategoricalDistribution(values)
        elif len(ends) != 2 or entry.bare_type not in (int, float) or None in ends or ends[0] >= ends[1]:
            raise UsageError(
                f"--vary {name}={values} is no range from a lower number to a higher. Choices take commas."
            )
        else:
            kind = IntDistribution if entry.bare_type is int else FloatDistribution
            found[name] = kind(ends[0], ends[1], log=ends[1] >= _WIDE * ends[0] > 0)
    return found


def parsed(settings: Mapping[str, object], config: Config) -> dict[str, Any]:
    """Returns a trial's settings as options. Three digits of a drawn number are enough."""
    problems: list[str] = []
    rounded = {name: float(f"{x:.3g}") if isinstance(x, float) else x for name, x in settings.items()}
    options = loading.parse_all(rounded, problems, lambda name: f"--vary {name}", table=_table(config))
    loading.refuse(problems)
    return options


def defaults_in(varied: Mapping[str, BaseDistribution], config: Config) -> dict[str, object]:
    """Returns those of the run's own values that a trial could be given too."""
    options = config.options()
    found: dict[str, object] = {}
    for name, spread in varied.items():
        value = options.get(name)
        if isinstance(spread, CategoricalDistribution):
            if same := [text for text in spread.choices if parsed({name: text}, config)[name] == value]:
                found[name] = same[0]
        elif value is not None and spread.low <= value <= spread.high:  # type: ignore[attr-defined]
            found[name] = value
    return found


def _table(config: Config) -> dict[str, Option]:
    return OPTIONS | registry.all_options(registry.find(config.algorithm.algo))


def _text(value: object) -> str:
    return "none" if value is None else saved if isinstance(saved := plain(value), str) else json.dumps(saved)
