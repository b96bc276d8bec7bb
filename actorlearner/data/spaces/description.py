"""Turns spaces into plain data, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from actorlearner.data.spaces import storage

Path = tuple[str | int, ...]
HUGE = 99_999  # a bound that is so far from zero stands for none


def keys_of(space: spaces.Dict, declared: bool) -> list[str]:
    """Returns the keys, sorted or as `declared`. That order matters only for actions, whose flat masks follow it."""
    return list(space.spaces) if declared else sorted(space.spaces, key=str)


def walk(space: Space, path: Path = (), declared: bool = False) -> Iterator[tuple[Path, Space]]:
    """Yields the leaves of a space with their paths."""
    if isinstance(space, spaces.Dict):
        for key in keys_of(space, declared):
            yield from walk(space[key], (*path, key), declared)
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from walk(part, (*path, index), declared)
    else:
        yield path, space


def spell(root: str, path: Path) -> str:
    return root + "".join(f'["{part}"]' if isinstance(part, str) else f"[{part}]" for part in path)


def describe(space: Space, declared: bool = False) -> dict[str, object]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, describe(space[key], declared)] for key in keys_of(space, declared)]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe(part, declared) for part in space.spaces]}
    if stored := storage.of(space):
        return {"type": stored.SPACE.__name__, **stored.describe(space)}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": [int(n) for n in space.shape], "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": [int(n) for n in space.shape]}
    return {"type": "Text"}  # anything else is ignored, or was refused when its Spaces was made


def rebuild(data: Mapping[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in data["parts"]])
        case name if name in storage.by_name():
            return storage.by_name()[name].rebuild(data)
        case "Box":
            low, high = (np.full(data["shape"], data[side], data["dtype"]) for side in ("low", "high"))
            return spaces.Box(low, high, dtype=np.dtype(data["dtype"]).type)
        case "Discrete":
            space: Space = spaces.Discrete(data["n"], start=data["start"])
            space.dtype = np.dtype(data["dtype"])
            return space
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], dtype=data["dtype"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
    raise ValueError(f"there is no space {data['type']}")


def _bound(values: np.ndarray) -> object:
    return values.flat[0].item() if values.size and (values == values.flat[0]).all() else values.tolist()
