"""Finds algorithms and their options. `--algo name` is the class of that name in the file `name.py` beside this one."""

import inspect
import os
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import Field, make_dataclass
from functools import cache
from importlib import import_module
from types import MappingProxyType, SimpleNamespace
from typing import Any

from actorlearner.algorithms import optimiser
from actorlearner.algorithms.auto import AUTO, Choice, preferences
from actorlearner.algorithms.base import Algorithm
from actorlearner.algorithms.task import NO_EXPLORATION, Task
from actorlearner.config import combinations, imports, loading, secrets
from actorlearner.config.option import Option, default_values
from actorlearner.config.schema import OPTIONS, AlgorithmConfig, Config, option, starts_trained
from actorlearner.errors import UsageError, suggestion

_EPSILON = 0.05  # at the start of a run whose policy is trained already
BUILT_IN: dict[str, type[Algorithm]] = {
    name: kind
    for _, name, _ in pkgutil.iter_modules([os.path.dirname(__file__)])
    for title, kind in vars(import_module(f"{__package__}.{name}")).items()
    if title.lower() == name and isinstance(kind, type) and issubclass(kind, Algorithm)
}


def find(reference: object) -> type[Algorithm]:
    """Returns an algorithm's class. `auto` is PPO until `choose` has seen the task: all take the same options."""
    if imports.is_plain_name(reference):
        if reference.lower() == AUTO:
            return BUILT_IN["ppo"]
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


def own_options(kind: type[Algorithm]) -> dict[str, Option]:
    """Returns the options that an algorithm declares, beyond those that every run has."""
    own = {}
    for options in (vars(parent).get("Options") for parent in reversed(kind.__mro__)):
        if isinstance(options, type) and issubclass(options, Algorithm.Options):
            for name, hint in inspect.get_annotations(options, eval_str=True).items():
                if name in OPTIONS or not hasattr(options, name):
                    fix = "Every run has it: set its default in `defaults`" if name in OPTIONS else "It needs a default"
                    raise UsageError(f"{kind.__name__}.Options cannot declare {name}. {fix}.")
                value = getattr(options, name)
                facts = value.metadata if isinstance(value, Field) else {"default": value, "help": ""}
                own[name] = Option(name=name, type=hint, **facts)
    return own


def all_options(*more: type[Algorithm]) -> dict[str, Option]:
    """Returns the built-in algorithms' options and those of `more`. Any run accepts them, and keeps only its own."""
    return {name: entry for kind in (*BUILT_IN.values(), *more) for name, entry in own_options(kind).items()}


def readers(name: str) -> list[str]:
    """Lists the built-in algorithms that read an option of an algorithm or a feed."""
    return [title for title, kind in BUILT_IN.items() if name in _read_by(kind)]


def _read_by(kind: type[Algorithm]) -> list[str]:
    return [*own_options(kind), *kind.feed.options]


def is_auto(given: Mapping[str, object]) -> bool:
    return isinstance(name := given.get("algo", AUTO), str) and name.lower() == AUTO


def choose(task: Task, given: Mapping[str, object]) -> Choice:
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


def declared_defaults(kind: type[Algorithm], task: Task) -> dict[str, object]:
    """Returns the defaults that a class changes by `default_options` and `defaults`, over those of its parents."""
    return _with_layers(kind).default_options(task)


@cache
def _with_layers(kind: type[Algorithm]) -> type[Algorithm]:
    """Returns a subclass in which each `defaults` is a `default_options` before its class, where `super` finds it."""
    bases: list[type] = []
    for parent in kind.__mro__[: kind.__mro__.index(Algorithm)]:
        bases += [_layer(parent), parent] if "defaults" in vars(parent) else [parent]
    return type(kind.__name__, tuple(bases), {}) if any(each not in kind.__mro__ for each in bases) else kind


def _layer(parent: type) -> type:
    declared = vars(parent)["defaults"]

    class Layer(Algorithm):
        @classmethod
        def default_options(cls, task: Task) -> dict[str, object]:
            if not isinstance(declared, str):
                return super().default_options(task) | dict(declared)
            if declared not in BUILT_IN:
                raise UsageError(f"{parent.__name__}.defaults is {declared!r}. Use a dict, or {', '.join(BUILT_IN)}.")
            return {
                name: x for name, x in declared_defaults(BUILT_IN[declared], task).items() if name != "distribution"
            }

    return Layer


def defaults(kind: type[Algorithm], task: Task, given: Mapping[str, Any] = MappingProxyType({})) -> dict[str, Any]:
    """Returns the default of every option for an algorithm and a task, beside the options that are `given`."""
    table = OPTIONS | all_options(kind)
    problems: list[str] = []
    found = ({} if kind.head is None else {"distribution": kind.head}) | declared_defaults(kind, task)
    changed = loading.parse_all(found, problems, str, lambda key: f"{kind.__name__}'s defaults: ", table)
    loading.refuse(problems)
    options = default_values(table) | changed
    if starts_trained(given):  # the policy fills a replay buffer too, and not random play
        options |= NO_EXPLORATION | {"epsilon_start": max(_EPSILON, given.get("epsilon_end", 0))}
    if given.keys() & {"entropy_coef", "entropy_floor", "distribution"} or not options["entropy_coef"]:
        options["entropy_target"] = None
    options |= kind.feed.default_options(options | dict(given))
    if given.get("duration_key") and options["gamma"] == 0.99:  # which suits a step, and not any unit of time
        options["gamma"] = None
    return options | optimiser.default_options(options | dict(given))


def provisional(given: Mapping[str, object], task: Task | None = None) -> Config:
    """Returns a config to check from before the machine has been looked at and, without a `task`, the env."""
    asked = Config.of(given)
    task = task or Task(steps=asked.run.steps, tensor=asked.env.env_backend == "tensor")
    algo = choose(task, given).name if is_auto(given) else given["algo"]
    options = defaults(find(algo), task, given) | dict(given) | {"algo": algo}
    if "batch_rollouts" not in given:
        options["batch_rollouts"] = 1 if options["lag"] == "free" else max(1, asked.actor.actors)
    return Config.of(options)


def problems(config: Config, task: Task | None = None) -> list[str]:
    """Lists what keeps a config from running. Without a `task`, it checks only what does not depend on one."""
    kind = find(config.algorithm.algo)
    options = SimpleNamespace(**default_values(all_options(kind)) | config.options())
    own = kind.check_options(options, task or Task(images=True))
    return [*combinations.problems(config), *(own or ()), *kind.feed.problems(config)]


def notices(config: Config, usual: Mapping[str, object]) -> Iterator[str]:
    """Yields a warning for options that were changed from `usual`, and that this algorithm does not read."""
    kind = find(config.algorithm.algo)
    read = _read_by(kind)
    unread = [name for name, value in config.options().items() if name not in read and value != usual[name]]
    yield from combinations.without_effect({name: _either(names) for name in unread if (names := readers(name))})
    yield from kind.feed.notices(config)
    yield from optimiser.notices(config.optimiser, usual)


def _either(names: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def config_for(kind: type[Algorithm], config: Config) -> Any:
    """Returns an algorithm's `config`: the options that it declares, and those of `AlgorithmConfig`."""
    table = own_options(kind)
    saved = {name: value for name, value in config.algorithm_options.items() if name in table}
    values = default_values(table) | loading.parse_rest(saved, table)
    values = {name: secrets.filled(value, name) for name, value in values.items()}
    added = [(name, entry.type, option(None, "")) for name, entry in table.items()]
    options = make_dataclass("Options", added, bases=(AlgorithmConfig,), frozen=True)
    return options(**vars(config.algorithm), **values)
