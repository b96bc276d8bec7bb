"""Describes a call of a method of every training env as plain data, for the wire and for checkpoints."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict

from actorlearner.config import keywords
from actorlearner.envs.adapters.adapter import Adapter
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
_NO_METHOD = "call_envs: neither the env nor a wrapper around it has a method {!r}."


class EnvCall(TypedDict):
    method: str
    arguments: str  # JSON
    restored: bool  # from a checkpoint


def encode(method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> EnvCall:
    """Returns a call whose arguments are copied as they are now."""
    if not isinstance(method, str):
        raise UsageError(f"call_envs takes the name of a method first, not {method!r}.")
    packed = keywords.pack([list(args), [[name, value] for name, value in kwargs.items()]])
    call = EnvCall(method=method, arguments=json.dumps(packed), restored=False)
    _arguments(call)
    return call


def apply(call: EnvCall, adapter: Adapter) -> None:
    """Calls the method on each of an adapter's envs."""
    with _making(call) as method:
        if not adapter.ask("has_attr", [0], method)[0] or adapter.ask("is_data", [0], method)[0]:
            raise UsageError(_NO_METHOD.format(method))
        adapter.ask("call", None, method, *_arguments(call))


def apply_to_each(call: EnvCall, envs: Sequence[Any]) -> None:
    """Calls the method on each of some PettingZoo envs."""
    with _making(call) as method:
        for env in envs:
            if not callable(found := getattr(env, method, None) or getattr(env.unwrapped, method, None)):
                raise UsageError(_NO_METHOD.format(method))
            args, kwargs = _arguments(call)
            found(*args, **kwargs)


@contextmanager
def _making(call: EnvCall) -> Iterator[str]:
    method = call["method"]
    try:
        yield method
    except Exception as error:
        if not call["restored"]:
            error.add_note(f"(in call_envs({method!r}), from a callback)")
            raise
        # It may be the call that ended the run, which could then never be resumed.
        log.warning(f"the saved call_envs({method!r}) failed, and is left out: {type(error).__name__}: {error}")


def _arguments(call: EnvCall) -> tuple[tuple[object, ...], dict[str, object]]:
    def refuse_imports(table: dict[str, object]) -> dict[str, object]:
        if keywords.IMPORT in table:
            raise UsageError(table[keywords.IMPORT])
        return table

    try:
        packed = json.loads(call["arguments"], object_hook=refuse_imports)
        keywords.require_whole(packed, "an argument")
    except UsageError:
        raise UsageError(
            f"call_envs({call['method']!r}) was given an object, which cannot be sent or saved. "
            "Pass numbers, text, None and NumPy arrays, or lists, tuples and dicts of them."
        ) from None
    args, kwargs = keywords.unpack(packed)
    return tuple(args), dict(kwargs)
