"""Finds out whether copies of an env disturb each other, as they do if they drive one simulator or write one log."""

import gc
import io
import os
import random
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType

import gymnasium as gym
import numpy as np

from actorlearner.envs.adapters.adapter import layers
from actorlearner.envs.batch import EnvBatch, Observations, Step

_STEPS = 16
_SECONDS = 0.2  # of one episode of the trial, which is cut short for a slow env
# Whether the second copy plays meanwhile, in each episode. An env whose episodes merely differ will not follow this.
_DISTURBED = (False, True, False, False, True, True, False, True, False, False, False, True)
_MOST_OBJECTS = 5000  # that are looked at, the nearest to the env first
_MOST_PARTS = 500  # of one object; one with more holds data


def disturbs(first: EnvBatch, second: EnvBatch) -> bool:
    """Returns whether the first env repeats an episode when it plays alone, but not when the second plays meanwhile."""
    keep_generators = partial(_generators_kept, *first.adapter.ask("examine", [0], lambda env: env))
    steps = _STEPS
    traces: dict[bool, list[bytes]] = {}
    for disturbed in _DISTURBED:
        trace: list[bytes] = []
        other = play(second, 1)
        start = time.monotonic()
        with keep_generators():
            for seen in play(first, 0):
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


def play(batch: EnvBatch, seed: int) -> Iterator[bytes]:
    """Resets envs and plays at random, and yields all that they give."""
    obs = batch.reset(seed)
    rng = np.random.default_rng(seed)
    yield as_bytes(obs)
    while True:
        batch.send(batch.random_actions(obs, rng))
        step = batch.recv()
        obs = step.obs
        yield as_bytes(obs, step)


def as_bytes(obs: Observations, step: Step | None = None) -> bytes:
    """Returns observations, and the rewards and flags of the step that led to them, in a form that can be compared."""
    outcome = (step.reward, step.terminated, step.truncated) if step else ()
    return b"".join(array.tobytes() for array in (*obs.values(), *outcome))


@contextmanager
def _generators_kept(env: gym.Env) -> Iterator[None]:
    """Undoes what is drawn in the block from the random generators that copies share, which does no harm."""
    states = [get() for get, _ in _generators(env)]
    try:
        yield
    finally:  # they are looked up again, since seeding may have replaced them
        for (_, put), state in zip(_generators(env), states, strict=False):
            put(state)


def _generators(env: gym.Env) -> Iterator[tuple[Callable[[], object], Callable[..., object]]]:
    """Yields a getter and a setter of the state of the global generators, and of those of the env's code and spaces."""
    yield random.getstate, random.setstate
    yield np.random.get_state, np.random.set_state
    if torch := sys.modules.get("torch"):
        yield torch.get_rng_state, torch.set_rng_state
    owners = [getattr(layer, "old_env", layer) for layer in layers(env)]
    members = [member for owner in owners for kind in type(owner).__mro__ for member in vars(kind).values()]
    modules = {each.__module__: each.__globals__ for each in members if isinstance(each, FunctionType)}
    found = members + [value for module in modules.values() for value in module.values()]
    held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    for each in [*found, *_of_spaces([env.observation_space, env.action_space, *found, *held])]:
        if isinstance(each, np.random.Generator):
            yield partial(getattr, each.bit_generator, "state"), partial(setattr, each.bit_generator, "state")
        elif isinstance(each, np.random.RandomState):
            yield each.get_state, each.set_state
        elif type(each) is random.Random:
            yield each.getstate, each.setstate


def _of_spaces(values: Iterable[object]) -> Iterator[np.random.Generator]:
    """Yields the generators that the spaces among these values sample with."""
    for each in values:
        if isinstance(each, gym.spaces.Dict | gym.spaces.Tuple):
            yield from _of_spaces(each.values() if isinstance(each, gym.spaces.Dict) else each)
        elif isinstance(each, gym.Space):
            yield each.np_random
            yield from _of_spaces(vars(each).values())  # such as the space of a Sequence's entries


def written_by(env: object) -> dict[tuple[int, int], tuple[str, tuple[int, int]]]:
    """Finds the files that an env holds open for writing from their start, where a second copy would overwrite them.

    Returns each one's name, and the process and descriptor that hold it, by the file's device and inode.
    """
    found = {}
    for each in _reachable(env):
        if isinstance(each, io.IOBase):
            with suppress(OSError, ValueError, AttributeError):  # it is closed, or is no file
                mode, name, status = each.mode, each.name, os.fstat(each.fileno())  # type: ignore[attr-defined]
                if "w" in str(mode) and each.fileno() > 2 and stat.S_ISREG(status.st_mode):
                    found[status.st_dev, status.st_ino] = str(name), (os.getpid(), each.fileno())
    return found


def _reachable(root: object) -> Iterator[object]:
    """Yields what an object holds, however deeply, as through a wrapper, a CSV writer or a logger."""
    queue, seen = [root], {id(root)}
    for each in queue:
        yield each
        if len(queue) < _MOST_OBJECTS and len(parts := gc.get_referents(each)) <= _MOST_PARTS:
            for part in filter(gc.is_tracked, parts):
                if id(part) not in seen and not issubclass(type(part), type | ModuleType | FunctionType):
                    seen.add(id(part))
                    queue.append(part)
