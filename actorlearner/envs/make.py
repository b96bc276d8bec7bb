"""Turns what `--env` names into Gymnasium envs."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Self, TypeVar

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from actorlearner.config import imports, keywords
from actorlearner.envs import old_api
from actorlearner.errors import UsageError, suggestion

Made = TypeVar("Made")


class IsAGame(UsageError):
    """An env of several agents was found where an env of one was asked for."""


@dataclass(frozen=True)
class EnvMaker:
    """Makes single envs or natively vectorised batches of one env. It can be sent to a child process.

    A suite of registered envs that needs more than `gym.make` has a subclass, which `suites.maker_of` chooses.
    """

    env: str | Callable[..., object]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[object] = ()
    # A factory is given these only where it names them: rank, actor_id, device, env_index.
    offered: Mapping[str, Any] = field(default_factory=dict)
    sticky_actions: float = 0.0
    threads: int = 1

    @property
    def name(self) -> str:
        return imports.name_of(self.env)

    @property
    def stacked_frames(self) -> int:
        """Returns how many frames an observation has, where no wrapper says so."""
        return 1

    @property
    def steps_in_own_threads(self) -> bool:
        """Returns whether the vectorised form works between `send` and `recv` without a thread of ours."""
        return False

    def envpool_arguments(self) -> tuple[str, dict[str, object]]:
        """Returns EnvPool's name for the env, and its keywords."""
        return str(self.env), dict(self.kwargs)

    def steps_per_second(self, metadata: Mapping[str, float]) -> float:
        """Returns the rate at which the env plays in real time."""
        return metadata.get("render_fps") or 30

    def starting_at(self, row: int) -> Self:
        """Returns the maker of the envs from `row` on, which get the next numbers as their `env_index`."""
        return replace(self, offered={**self.offered, "env_index": self.offered.get("env_index", 0) + row})

    def one(self) -> gym.Env:
        """Makes a single env, wrapped."""
        if _is_game(env := self._made()):
            getattr(env, "close", lambda: None)()
            raise IsAGame(
                f"env {self.name} has several agents. Only actors step such a game, so it takes no --env-backend or "
                "--tuple-agents, and is for no vector env."
            )
        if not isinstance(env := old_api.modernised(env), gym.Env):
            raise UsageError(
                f"env {self.name} returned a {type(env).__name__}, not a gymnasium.Env. "
                "A factory that returns a vector env must take `num_envs`."
            )
        return self._wrapped(env)

    def game(self) -> Any:
        """Makes an env of several agents, wrapped."""
        if not _is_game(env := self._made()):
            raise UsageError(f"the run is of a game, but env {self.name} returned a {type(env).__name__}.")
        return self._wrapped(env)

    def _made(self) -> object:
        source = self._source()
        return self._one_by_id(source) if isinstance(source, str) else self._call(source)

    def has_single_form(self) -> bool:
        """Returns whether `one` can be called."""
        source = self._source()
        return gym.spec(source).entry_point is not None if isinstance(source, str) else not self.is_vectorised()

    def factory(self) -> Callable[..., object]:
        """Returns the callable that makes the env, which for an id is its entry point."""
        source = self._source()
        if not isinstance(source, str):
            return source
        with _naming_missing_packages(source):
            return _entry_point(gym.spec(source).entry_point or gym.spec(source).vector_entry_point)

    def takes(self, keyword: str, if_passed_on: bool) -> bool:
        """Returns whether the env takes a keyword. `if_passed_on` is the answer for a factory with **kwargs."""
        return keyword in imports.parameters(self.factory()) or (if_passed_on and _passes_on(self.factory()))

    def is_vectorised(self) -> bool:
        """Returns whether `vector` can be called."""
        source = self._source()
        if not isinstance(source, str):
            return "num_envs" in imports.parameters(source)
        # The wrappers and keywords of a registered env are written for a single one.
        return gym.spec(source).entry_point is None or (not self.wrappers and self._vector_takes_kwargs(source))

    def vector(self, num_envs: int) -> Any:
        """Makes the env's own vectorised form: a Gymnasium vector env, or whatever the user's factory returns."""
        source = self._source()
        if isinstance(source, str):
            return self._wrapped(self._vector_by_id(source, num_envs))
        return self._wrapped(self._call(source, num_envs=num_envs))

    def _register(self) -> None:
        """Adds the suite's ids to Gymnasium's registry, so that they work as typed."""

    def _one_by_id(self, name: str) -> object:
        return self._registered(gym.make, name, self.kwargs, disable_env_checker=True)

    def _vector_by_id(self, name: str, num_envs: int) -> object:
        return self._registered(
            gym.make_vec, name, self.kwargs, num_envs=num_envs, vectorization_mode="vector_entry_point"
        )

    def _vector_takes_kwargs(self, name: str) -> bool:
        spec = gym.spec(name)
        if not spec.vector_entry_point or spec.additional_wrappers:
            return False
        return self.kwargs.keys() <= imports.parameters(_entry_point(spec.vector_entry_point)).keys()

    def _source(self) -> str | Callable[..., object]:
        """Returns a registered id, or a factory."""
        if not isinstance(self.env, str) or self.env.startswith(imports.UNIMPORTABLE):
            return imports.load(self.env, "env")
        where, _, name = self.env.rpartition(":")
        if where:
            module = imports.import_source(where, "env")
            if hasattr(module, name.partition(".")[0]) or (name not in gym.registry and "-" not in name):
                return imports.load(self.env, "env")
        if name not in gym.registry:
            self._register()
        if name not in gym.registry and (game := _registered_game(name)):
            return game
        try:
            return gym.spec(name).id
        except gym.error.Error as error:
            if atari := re.fullmatch(r"([A-Za-z]+?)(?:NoFrameskip|Deterministic)-v[04]", name):
                raise UsageError(f"unknown env {self.env!r}. For Atari, write ALE/{atari[1]}-v5.") from None
            raise UsageError(
                f"unknown env {self.env!r}: {error} Give a Gymnasium id, module:EnvId, module:callable or "
                "path/file.py:callable."
            ) from None

    def _call(self, factory: Callable[..., object], **ours: object) -> object:
        named = imports.parameters(factory)
        offered = {key: value for key, value in self.offered.items() if key in named}
        arguments = {**offered, **keywords.for_call(factory, self.kwargs), **ours}
        _require_arguments(factory, f"env {self.name}", "See --env-kwargs.", **arguments)
        with _naming_passed_on(factory, self.kwargs):
            return factory(**arguments)

    def _registered(self, make: Callable[..., Made], name: str, kwargs: Mapping[str, object], **ours: object) -> Made:
        """Calls `gym.make` or `gym.make_vec`, which keep some of the keywords and pass the rest to the entry point."""
        with _naming_missing_packages(name):
            entry = _entry_point(gym.spec(name).entry_point if make is gym.make else gym.spec(name).vector_entry_point)
            named = imports.parameters(entry)
            if "env_index" in self.offered and "env_index" in named:
                ours["env_index"] = self.offered["env_index"]
            known = [*named, *imports.parameters(make)]
            if named and not _passes_on(entry) and (unknown := sorted(kwargs.keys() - known)):
                hint = suggestion(unknown[0], named)
                raise UsageError(f"env {name} takes no keyword {unknown[0]!r}.{hint} See --env-kwargs.")
            with _naming_passed_on(entry, kwargs.keys() - known):
                return make(name, **{**ours, **keywords.for_call(entry, kwargs)})

    def _wrapped(self, env: object) -> Any:
        for wrapper in self.wrappers:
            kwargs = dict(wrapper) if isinstance(wrapper, Mapping) else {"wrapper": wrapper}
            env = _wrap(imports.load(kwargs.pop("wrapper", ""), "wrappers"), env, kwargs)
        return env


def _registered_game(name: str) -> Callable[..., object] | None:
    """Returns the factory for an id of PettingZoo's own registry, such as classic/tictactoe-v3."""
    if not find_spec("pettingzoo"):
        return None
    import pettingzoo

    kinds = (kind for kind in ("parallel", "aec") if name in getattr(pettingzoo, f"{kind}_registry", ()))
    return next((partial(pettingzoo.make, kind, name) for kind in kinds), None)


def _is_game(env: object) -> bool:
    """Goes by what sets PettingZoo's and RLlib's APIs apart, and so needs no import: the spaces are given by agent."""
    if any(kind.__name__ == "MultiAgentEnv" for kind in type(env).__mro__):
        return True
    if callable(getattr(type(env), "action_space", None)) and not isinstance(env, gym.Env):
        return True
    return getattr(env, "action_space", None) is None and isinstance(getattr(env, "action_spaces", None), Mapping)


@contextmanager
def _naming_missing_packages(name: str) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"env {name} needs a package that is not installed: {error}") from None


def _entry_point(entry: str | Callable[..., object] | None) -> Callable[..., object]:
    if entry is None:
        raise UsageError("the env is registered only as a vector env: use --env-backend native.")
    return gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry


def _passes_on(function: Callable[..., object]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in imports.parameters(function).values())


@contextmanager
def _naming_passed_on(factory: Callable[..., object], given: Iterable[str]) -> Iterator[None]:
    """Adds to a TypeError the keywords that went into a factory's **kwargs, where they could not be checked."""
    try:
        yield
    except TypeError as error:
        if unchecked := [key for key in sorted(given) if key not in imports.parameters(factory)]:
            error.add_note(f"The env passes on {', '.join(map(repr, unchecked))} through **kwargs. See --env-kwargs.")
        raise


def _require_arguments(
    function: Callable[..., object], what: str, fix: str, /, *args: object, **kwargs: object
) -> None:
    try:
        imports.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"cannot call {what}: {error}. {fix}") from None
    except ValueError:
        pass  # a compiled callable with no signature


def _wrap(wrapper: Callable[..., object], env: object, kwargs: dict[str, object]) -> object:
    name, named = imports.name_of(wrapper), imports.parameters(wrapper)
    if isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper) and not isinstance(env, gym.Env):
        if _is_game(env):
            raise UsageError(f"the wrapper {name} is for Gymnasium envs. Use one of PettingZoo's or SuperSuit's.")
        raise UsageError(f"the wrapper {name} is for single envs, and this is a vector env. Use a VectorWrapper.")
    _require_arguments(wrapper, f"the wrapper {name}", "Write { wrapper = ..., KEY = VALUE }.", env, **kwargs)
    for key, value in kwargs.items():  # TOML has no tuples
        if isinstance(value, list) and key in named and str(named[key].annotation).startswith("tuple"):
            kwargs[key] = tuple(value)
    return wrapper(env, **keywords.for_call(wrapper, kwargs))


class Registration:
    """Takes an id that the user's script has registered itself along, to the process that unpickles it."""

    def __init__(self, env: object) -> None:
        # Any process finds the others by their names.
        own = isinstance(env, str) and ":" not in env and not env.startswith(("ALE/", "MinAtar/"))
        self._spec = gym.registry.get(str(env)) if own else None

    def __setstate__(self, state: dict[str, EnvSpec | None]) -> None:
        self._spec = state["_spec"]
        if self._spec:
            gym.registry.setdefault(self._spec.id, self._spec)
