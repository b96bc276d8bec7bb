"""Reads, joins and adds up the envs' infos.

Infos have two forms: a list of each env's dict, and Gymnasium's dict of arrays with a `_key` mask for each key.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs.adapters.step_arrays import object_array

Info = dict[Any, Any]
Infos = Info | list[Info]
MOST_SUMS = 64  # keys, so that a huge info neither slows the steps nor floods the metrics
_PLAIN = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.bool_})


def batched(infos: Infos, count: int) -> Info:
    """Returns Gymnasium's form, with every mask present."""
    batch: Info = {}
    if not isinstance(infos, list):
        for key, column, mask in _entries(infos, count):
            batch[key] = batched(column, count) if isinstance(column, dict) else column
            batch[f"_{key}"] = mask
        return batch
    found: dict[object, dict[int, Any]] = {}
    for row, info in enumerate(infos):
        for key, value in info.items():
            found.setdefault(key, {})[row] = value
    for key, values in found.items():
        rows = list(values)
        if all(isinstance(value, dict) for value in values.values()):
            batch[key] = batched([values.get(row, {}) for row in range(count)], count)
        else:
            column = _stacked(list(values.values()))
            batch[key] = _blank(column, count)
            batch[key][rows] = column
        batch[f"_{key}"] = np.zeros(count, bool)
        batch[f"_{key}"][rows] = True
    return batch


def per_env(infos: Infos, count: int) -> list[Info]:
    """Returns a dict for each env."""
    if isinstance(infos, list):
        return infos
    split: list[Info] = [{} for _ in range(count)]
    for key, column, mask in _entries(infos, count):
        if isinstance(column, dict):
            values = per_env(column, count)
        else:
            values = column.tolist() if column.ndim == 1 else list(column.copy())
        for row in np.flatnonzero(mask).tolist():
            split[row][key] = values[row]
    return split


def joined(batches: list[Info], count: int) -> Info:
    """Joins the results of `batched`, for `count` envs each, end to end."""
    whole: Info = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        given = [batch[key] for batch in batches if key in batch]
        if all(isinstance(part, dict) for part in given):
            whole[key] = joined([batch.get(key, {}) for batch in batches], count)
        elif not any(isinstance(part, dict) for part in given) and len({part.shape for part in given}) == 1:
            whole[key] = np.concatenate([batch[key] if key in batch else _blank(given[0], count) for batch in batches])
        else:
            parts = [batch.get(key, [None] * count) for batch in batches]
            whole[key] = object_array([v for p in parts for v in (per_env(p, count) if isinstance(p, dict) else p)])
    return whole


def numbered(infos: Infos, count: int) -> Info:
    """Returns the dict of each env that has an info, by the env's number."""
    return {row: info for row, info in enumerate(per_env(infos, count)) if info}


def renumbered(batches: list[Info], count: int) -> Info:
    """Joins the results of `numbered`, for `count` envs each, end to end."""
    return {index * count + row: info for index, batch in enumerate(batches) for row, info in batch.items()}


def entry(infos: Infos, key: str, count: int) -> Any:
    """Returns the batch of values under `key`, or else a list of them with None for each env that lacks it."""
    if not isinstance(infos, list):
        if key in infos and (f"_{key}" not in infos or as_array(infos[f"_{key}"]).all()):
            return infos[key]
        infos = per_env({name: infos[name] for name in (key, f"_{key}") if name in infos}, count)
    return [info.get(key) for info in infos]


def any_has(infos: Infos, key: str) -> bool:
    """Returns whether any env's info has the key."""
    return any(infos) and any(key in info for info in infos) if isinstance(infos, list) else key in infos


def finals_of(infos: Infos) -> Infos:
    """Returns the infos of the step itself, in place of those that ended envs gave when they were reset."""
    if isinstance(infos, list):
        return [info.get("final_info", info) for info in infos]
    final = infos.get("final_info", infos)
    return final if isinstance(final, Mapping) else [each or {} for each in final]  # type: ignore[return-value]


def numbers_in(info: Mapping[str, object], prefix: str = "") -> dict[str, float]:
    """Returns the numeric entries of one env's info, nested ones too."""
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, int | float) or (
            getattr(value, "shape", None) == () and as_array(value).dtype.kind in "biuf"
        ):
            found[f"{prefix}{key}"] = float(value if isinstance(value, int | float) else as_array(value))
        elif isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{key}/")
    return found


def number_columns(infos: Infos, rows: np.ndarray, count: int, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns the numeric entries of the envs in `rows`, with NaN where an env lacks the key."""
    if isinstance(infos, list):
        each = [numbers_in(infos[row], prefix) for row in rows.tolist()]
        keys = dict.fromkeys(key for numbers in each for key in numbers)
        return {key: np.array([numbers.get(key, np.nan) for numbers in each]) for key in keys}
    found: dict[str, np.ndarray] = {}
    for key, values in infos.items():
        if str(key).startswith("_") or key in ("env_id", "players"):  # ALE's and EnvPool's own bookkeeping
            continue
        if isinstance(values, dict):
            found |= number_columns(values, rows, count, f"{prefix}{key}/")
        elif getattr(values, "shape", None) == (count,) and (values := as_array(values)).dtype.kind in "biuf":
            present = as_array(infos[f"_{key}"])[rows] if f"_{key}" in infos else True
            found[f"{prefix}{key}"] = np.where(present, values[rows].astype(float), np.nan)
    return found


def step_numbers(infos: Infos, ended: np.ndarray, prefix: str = "") -> dict[str, np.ndarray]:
    """Returns the numeric entries of every env: the step's own, and not those of a reset which followed it."""
    rows = np.arange(len(ended))
    own = infos if isinstance(infos, list) else {key: value for key, value in infos.items() if key != "final_info"}
    numbers = number_columns(own, rows, len(rows), prefix)
    if not (ended.any() and any_has(infos, "final_info")):
        return numbers
    finals = number_columns(finals_of(infos), rows, len(rows), prefix)
    return {key: np.where(ended, finals.get(key, np.nan), numbers.get(key, np.nan)) for key in numbers | finals}


def _entries(batch: Info, count: int) -> Iterator[tuple[object, Info | np.ndarray, np.ndarray]]:
    """Yields each key with its rows and mask. A value that has no row for each env speaks for all of them."""
    masks = {f"_{key}" for key in batch}
    for key, value in batch.items():
        if key in masks:
            continue
        if isinstance(value, list | tuple) and len(value) == count:
            value = _stacked(list(value))
        elif not isinstance(value, dict) and getattr(value, "shape", ())[:1] != (count,):
            value = _stacked([value] * count)
        mask = as_array(batch[f"_{key}"]).astype(bool) if f"_{key}" in batch else np.ones(count, bool)
        yield key, value if isinstance(value, dict) else as_array(value), mask


def _stacked(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    if all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
        return np.stack(values)
    return object_array(values)


def _blank(like: np.ndarray, count: int) -> np.ndarray:
    shape = (count, *like.shape[1:])
    return np.full(shape, None) if like.dtype.hasobject else np.zeros(shape, like.dtype)


class InfoSums:
    """Keeps a sum for each env and key. A step that lacks a key adds nothing to it."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Lists are quicker for infos that come one by one, and arrays for those that come batched.
        self._listed: dict[str, list[float]] = {}
        self._batched: dict[str, np.ndarray] = {}

    def add(self, infos: Infos, valid: np.ndarray, ended: np.ndarray) -> None:
        if isinstance(infos, list):
            for row, info in enumerate(infos):
                if info and valid[row]:
                    self._add_one(row, info.get("final_info", info))
            return
        for key, values in step_numbers(infos, ended).items():
            if key in self._batched or len(self._batched) < MOST_SUMS:
                self._batched[key] = self._batched.get(key, 0) + np.where(valid & ~np.isnan(values), values, 0)

    def take(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the sums of the episodes that have ended in `rows`, by their metrics' names, and starts anew."""
        found = {}
        for key, array in self._batched.items():
            found[key], array[rows] = array[rows], 0
        for key, sums in self._listed.items():
            found[key] = found.get(key, 0) + np.array([sums[row] for row in rows.tolist()])
            for row in rows.tolist():
                sums[row] = 0.0
        return {f"info/{key}/sum": sums for key, sums in found.items()}

    def _add_one(self, row: int, info: Info) -> None:
        listed = self._listed
        for key, value in info.items():
            if key in listed and type(value) in _PLAIN:  # as nearly all are, at each step
                listed[key][row] += float(value) if value == value else 0.0
            elif type(value) is not str and not getattr(value, "shape", ()):
                for name, number in numbers_in({key: value}).items():
                    if name not in listed and len(listed) < MOST_SUMS:
                        listed[name] = [0.0] * self._size
                    if name in listed and number == number:
                        listed[name][row] += number
