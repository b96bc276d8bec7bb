"""Infos in their two forms: a dict for each env, and Gymnasium's one dict of arrays with a `_key` mask for each key."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from actorlearner.envs.pool.columns import objects

Info = dict[Any, Any]
Infos = Info | list[Info]


def batched(infos: Infos, count: int) -> Info:
    """Gymnasium's form, with every mask present."""
    if isinstance(infos, dict):
        return _batch_of(_entries(infos, count), count)
    found: dict[Any, dict[int, Any]] = {}
    for row, info in enumerate(infos):
        for key, value in info.items():
            found.setdefault(key, {})[row] = value
    batch: Info = {}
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
    """A dict for each env."""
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
    """The results of `batched` for `count` envs each, end to end."""
    whole: Info = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        given = [batch[key] for batch in batches if key in batch]
        if all(isinstance(part, dict) for part in given):
            whole[key] = joined([batch.get(key, {}) for batch in batches], count)
        elif not any(isinstance(part, dict) for part in given) and len({part.shape for part in given}) == 1:
            whole[key] = np.concatenate([batch[key] if key in batch else _blank(given[0], count) for batch in batches])
        else:
            parts = [batch.get(key, [None] * count) for batch in batches]
            whole[key] = objects([v for p in parts for v in (per_env(p, count) if isinstance(p, dict) else p)])
    return whole


def _entries(batch: Info, count: int) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """Each key with its rows and mask. A value that has no row for each env speaks for all of them."""
    masks = {f"_{key}" for key in batch}
    for key, value in batch.items():
        if key in masks:
            continue
        if isinstance(value, list | tuple) and len(value) == count:
            value = _stacked(list(value))
        elif not isinstance(value, dict) and getattr(value, "shape", ())[:1] != (count,):
            value = _stacked([value] * count)
        mask = np.asarray(batch[f"_{key}"], bool) if f"_{key}" in batch else np.ones(count, bool)
        yield key, value if isinstance(value, dict) else np.asarray(value), mask


def _batch_of(entries: Iterator[tuple[Any, Any, np.ndarray]], count: int) -> Info:
    batch: Info = {}
    for key, column, mask in entries:
        batch[key] = batched(column, count) if isinstance(column, dict) else column
        batch[f"_{key}"] = mask
    return batch


def _stacked(values: list[Any]) -> np.ndarray:
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        return np.array(values)
    if all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
        return np.stack(values)
    return objects(values)


def _blank(like: np.ndarray, count: int) -> np.ndarray:
    shape = (count, *like.shape[1:])
    return np.full(shape, None) if like.dtype.hasobject else np.zeros(shape, like.dtype)
