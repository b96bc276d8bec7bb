"""Finds algorithms and their options. `--algo name` is the class of that name in the file `name.py` beside this one."""

import inspect
import os
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import Field, make_dataclass
from importlib import import_module
from types import MappingProxyType, SimpleNamespace
from typing import Any

from actorlearner import imports
from actorlearner.algorithms import optimiser
from actorlearner.algorithms.auto import AUTO, Choice, preferences
from actorlearner.algorithms.base import Algorithm
from actorlearner.algorithms.task import NO_EXPLORATION, Task
from actorlearner.config import combinations, loading, secrets
from actorlearner.config.schema import OPTIONS, AlgorithmConfig, Config, flag, option, section
from actorlearner.errors import UsageError, suggestion

BUILT_IN: dict[str, type[Algorithm]] = {
    name: kind
    for _, name, _ in pkgutil.iter_modules([os.path.dirname(__file__)])
    for title, kind in vars(import_module(f"{__package__}.{name}")).items()
    if title.lower() == name and isinstance(kind, type) and issubclass(kind, Algorithm)
}


def find(reference: Any) -> type[Algorithm]:
    """Returns an algorithm's class. `auto` is PPO until `choose` has seen the task: all take the same options."""
    if isinstance(reference, str) and reference.lower() == AUTO:
        return BUILT_IN["ppo"]
    if imports.is_plain_name(reference):
        if reference.lower() not in BUILT_IN:
            hint = suggestion(reference.lower(), names := [AUTO, *BUILT_IN])
            raise UsageError(f"unknown algorithm {reference!r}.{hint} Use {', '.join(names)} or an import path.")
        return BUILT_IN[reference.lower()]
    found = imports.load(reference, "algo")
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise UsageError(
            f"the algo {imports.name_of(reference)} must be a subclass of actorlearner.algorithms.Algorithm."
        )
    return found


def own_options(kind: type[Algorithm]) -> dict[str, Field]:
    """Returns the options that an algorithm declares, beyond those that every run has."""
    own = {}
    for options in (vars(parent).get("Options") for parent in reversed(kind.__mro__)):
        if isinstance(options, type) and issubclass(options, Algorithm.Options):
            for name, hint in inspect.get_annotations(options, eval_str=True).items():
                if name in OPTIONS or not hasattr(options, name):
                    fix = "Every run has it: set its default in `defaults`" if name in OPTIONS else "It needs a default"
                    raise UsageError(f"{kind.__name__}.Options cannot declare {name}. {fix}.")
                entry = own[name] = each if isinstance(each := getattr(options, name), Field) else option(each, "")
                entry.name, entry.type = name, hint
    return own


def all_options(*more: type[Algorithm]) -> dict[str, Field]:
    """Returns the built-in algorithms' options, which any run accepts, and those of `more`."""
    return {name: entry for kind in (*BUILT_IN.values(), *more) for name, entry in own_options(kind).items()}


def readers(name: str) -> list[str]:
    """Lists the built-in algorithms that read an option of an algorithm or a feed."""
    return [title for title, kind in BUILT_IN.items() if name in _read_by(kind)]


def _read_by(kind: type[Algorithm]) -> list[str]:
    return [*own_options(kind), *kind.feed.options]


def is_auto(given: Mapping[str, Any]) -> bool:
    return isinstance(name := given.get("algo", AUTO), str) and name.lower() == AUTO


def choose(task: Task, given: Mapping[str, Any]) -> Choice:
    """Returns the algorithm that `auto` stands for: the first that suits the task, and reads and takes the options."""
    preferred = preferences(task, given)
    others = [Choice(name, "it takes the options that were given") for name in ("ppo", "appo", "dqn", "sac")]

    def takes(choice: Choice) -> bool:
        return not problems(provisional({**given, "algo": choice.name}, task), task)

    def reads(choice: Choice) -> bool:
        return all(choice.name in names for names in map(readers, given) if names)

    able = list(filter(takes, preferred + others))
    wanted = [*filter(reads, able), *filter(reads, preferred + others), *able, *preferred]
    return wanted[0]


def defaults(kind: type[Algorithm], task: Task, given: Mapping[str, Any] = MappingProxyType({})) -> dict[str, Any]:
    """Returns the default of every option for an algorithm and a task, beside the options that are `given`."""
    table, problems = OPTIONS | all_options(kind), list[str]()
    found = ({} if kind.head is None else {"distribution": kind.head}) | kind.default_options(task)
    changed = loading.parse_all(found, problems, str, lambda key: f"{kind.__name__}'s defaults: ", table)
    loading.refuse(problems)
    options = {name: loading.default_of(entry) for name, entry in table.items()} | changed
    if given.get("warm_start"):  # a trained policy is not to be scattered
        options |= NO_EXPLORATION
    if given.keys() & {"entropy_coef", "entropy_floor", "distribution"} or not options["entropy_coef"]:
        options["entropy_target"] = None
    if given.get("inference", options["inference"]) == "central":
        options["held_noise_steps"] = 0
    options |= kind.feed.default_options(options | dict(given))
    return options | optimiser.default_options(options | dict(given))


def provisional(given: Mapping[str, Any], task: Task | None = None) -> Config:
    """Returns a config from before the machine has been looked at and, without a `task`, the env."""
    task = task or Task(steps=given.get("steps", Task.steps), tensor=given.get("env_backend") == "tensor")
    if is_auto(given):
        given = {**given, "algo": choose(task, given).name}
    options = defaults(find(given["algo"]), task, given)
    fixed_lag = (options | dict(given))["lag"] != "free"
    return Config.of(options | {"batch_rollouts": max(1, given.get("actors", 1)) if fixed_lag else 1} | dict(given))


def problems(config: Config, task: Task | None = None) -> list[str]:
    """Lists what keeps a config from running. Without a `task`, it checks only what does not depend on one."""
    kind, options = find(config.algorithm.algo), SimpleNamespace(**config.options())
    own = kind.check_options(options, task or Task(images=True))
    return [*combinations.problems(config), *(own or ()), *kind.feed.problems(config)]


def notices(config: Config, usual: Mapping[str, Any]) -> Iterator[str]:
    """Yields a warning for options that were changed from `usual`, and that this algorithm does not read."""
    kind, options, unread = find(config.algorithm.algo), config.options(), dict[str, list[str]]()
    read = _read_by(kind)
    for name, value in options.items():
        if name not in read and value != usual[name] and (names := readers(name)):
            unread.setdefault(" or ".join(filter(None, [", ".join(names[:-1]), names[-1]])), []).append(flag(name))
    yield from (f"{', '.join(flags)} will have no effect without {names}" for names, flags in unread.items())
    yield from kind.feed.notices(config)
    yield from optimiser.notices(config.optimiser, usual)


def config_for(kind: type[Algorithm], config: Config) -> Any:
    """Returns an algorithm's `config`. It has the built-in algorithms' options too, which any subclass may read."""
    table = all_options(kind)
    values = {name: loading.default_of(entry) for name, entry in table.items()}
    values |= loading.parse_rest(config.algorithm_options, table) | vars(config.algorithm)
    values |= {name: secrets.filled(values[name], name) for name in table}
    added = [(name, entry.type, option(None, "")) for name, entry in table.items()]
    return section(make_dataclass("Options", added, bases=(AlgorithmConfig,), frozen=True), values)
