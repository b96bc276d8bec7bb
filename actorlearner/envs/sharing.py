"""Finds out whether copies of an env in one process disturb each other, as they do if they drive one simulator."""

import dis
import inspect
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from typing import Any

import gymnasium as gym
import numpy as np

from actorlearner.envs.adapters.adapter import layers
from actorlearner.envs.batch import EnvBatch
from actorlearner.spaces.description import walk

_STEPS = 16
_SECONDS = 0.2  # of one episode of the trial, which is cut short for a slow env
# Whether the second copy plays meanwhile, in each episode. An env whose episodes merely differ will not follow this.
_DISTURBED = (False, True, False, False, True, True, False, True, False, False, False, True)
_SAFE_PACKAGES = {*sys.stdlib_module_names, "numpy", "torch", "gymnasium", "ale_py"} - {"ctypes", "importlib"}
_CONSTANTS = (type(None), Number, str, bytes, range, Enum, PurePath, gym.Space)


def may_share_state(thing: Any, inside_class: bool = False, depth: int = 8) -> bool:
    """Returns False where a factory's code refers to nothing that copies could share, which spares it the trial."""
    if isinstance(thing, _CONSTANTS):
        return False
    if isinstance(thing, tuple | frozenset):
        parts = list(thing)
    elif isinstance(thing, partial):
        parts = [thing.func, *thing.args, *thing.keywords.values()]
    elif isinstance(thing, staticmethod | classmethod | property):
        parts = [thing.fget, thing.fset] if isinstance(thing, property) else [thing.__func__]
    elif inspect.ismodule(thing) or inspect.isclass(thing) or inspect.isroutine(thing):
        home = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or ""
        if home.partition(".")[0] in _SAFE_PACKAGES:
            return False
        if inspect.isclass(thing) and not inside_class:  # a class that a method names may serve it as a global
            own = {name: value for name, value in vars(thing).items() if not name.startswith("__") or callable(value)}
            bases = any(may_share_state(base) for base in thing.__bases__)
            return bases or any(may_share_state(own[name], True) for name in own.keys() - {"metadata"})
        if not inspect.isfunction(thing) or _reaches_outside(thing):
            return True
        named = inspect.getclosurevars(thing)
        parts = [value for name, value in (named.globals | named.nonlocals).items() if name != "__class__"]  # type: ignore[operator]
        parts += [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
    else:
        return True
    return not depth or any(may_share_state(part, inside_class, depth - 1) for part in parts)


def _reaches_outside(function: Any) -> bool:
    """Returns whether a function assigns a global, imports, looks up an env by its id, or gets hold of a class."""
    if any(each.opname in ("STORE_GLOBAL", "IMPORT_NAME") for each in dis.get_instructions(function)):
        return True
    names = {*function.__code__.co_names, *function.__code__.co_varnames}
    return bool(names & {"make", "type", "__class__", "cls", "globals"})


def disturbs(first: EnvBatch, second: EnvBatch) -> bool:
    """Returns whether the first env repeats an episode when it plays alone, but not when the second plays meanwhile."""
    keep_generators = partial(_generators_kept, first.adapter.envs[0])  # type: ignore[attr-defined]
    steps = _STEPS
    traces: dict[bool, list[bytes]] = {}
    for disturbed in _DISTURBED:
        trace: list[bytes] = []
        other, start = _play(second, 1), time.monotonic()
        with keep_generators():
            for seen in _play(first, 0):
                trace.append(seen)
                if len(trace) > steps or (not traces and len(trace) > 2 and time.monotonic() - start > _SECONDS):
                    break
                if disturbed:
                    with keep_generators():
                        next(other)
        steps = len(trace) - 1
        if traces.setdefault(disturbed, trace) != trace or traces.get(True) == traces[False]:
            return False
    return True


def _play(batch: EnvBatch, seed: int) -> Iterator[bytes]:
    """Resets an env and plays at random, and yields all that it gives."""
    obs, rng = batch.reset(seed), np.random.default_rng(seed)
    outcome: tuple[np.ndarray, ...] = ()
    while True:
        yield b"".join(array.tobytes() for array in (*obs.values(), *outcome))
        batch.send(batch.random_actions(obs, rng))
        step = batch.recv()
        obs, outcome = step.obs, (step.reward, step.terminated, step.truncated)


@contextmanager
def _generators_kept(env: gym.Env) -> Iterator[None]:
    """Undoes what is drawn in the block from the random generators that copies share, which does no harm."""
    states = [get() for get, _ in _generators(env)]
    try:
        yield
    finally:  # they are looked up again, since seeding may have replaced them
        for (_, put), state in zip(_generators(env), states, strict=False):
            put(state)


def _generators(env: gym.Env) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Yields a getter and a setter of the state of the global generators, and of those of the env's code and spaces."""
    yield random.getstate, random.setstate
    yield np.random.get_state, np.random.set_state
    if torch := sys.modules.get("torch"):
        yield torch.get_rng_state, torch.set_rng_state
    found = [part.np_random for space in (env.observation_space, env.action_space) for _, part in walk(space)]
    for kind in (kind for layer in layers(env) for kind in type(getattr(layer, "old_env", layer)).__mro__):
        found += [*vars(kind).values(), *getattr(vars(kind).get("step"), "__globals__", {}).values()]
    for each in found:
        if isinstance(each, np.random.Generator):
            yield partial(getattr, each.bit_generator, "state"), partial(setattr, each.bit_generator, "state")
        elif isinstance(each, np.random.RandomState):
            yield each.get_state, each.set_state
        elif type(each) is random.Random:
            yield each.getstate, each.setstate
