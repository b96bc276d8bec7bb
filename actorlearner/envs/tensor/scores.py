"""Adds up the episodes of tensor envs on their device."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.rollout import join_episodes
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.info_sums import MOST_SUMS
from actorlearner.envs.tensor.interfaces import FINAL_KEYS, Info
from actorlearner.processes import hardware

_NO_SCORES = (*FINAL_KEYS, MASK)


class _Noted(NamedTuple):
    """Holds the scores at one step, of the envs that go on too, since picking out the others would be a wait."""

    ended: Tensor  # [B]
    names: list[str]
    columns: Tensor  # [names, B]
    shared: dict[str, float]  # numbers that the env gave on the host, for all its episodes


class Scores:
    """Keeps each slot's return and length, and the numbers in the info as its episode ends, with their sums."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._returns = torch.zeros(size, dtype=hardware.dtype(np.float64, device), device=device)
        self._lengths = torch.zeros_like(self._returns)
        self._sums: dict[str, Tensor] = {}  # of the numbers that the info has for each env
        self._steps: list[_Noted] = []

    def add(self, reward: Tensor, ended: Tensor, info: Info) -> None:
        columns = {"return": self._returns.add_(reward), "length": self._lengths.add_(1)}
        shared = {}
        for name, value in _numbers(info, "info/"):
            if isinstance(value, Tensor) and value.device == ended.device and value.shape in ((), (1,), ended.shape):
                columns[name] = value.expand(ended.shape)
                if value.shape == ended.shape and (name in self._sums or len(self._sums) < MOST_SUMS):
                    self._sums[name] = self._sums.get(name, 0) + value.to(self._returns.dtype).nan_to_num()
            elif isinstance(value, int | float | np.number) or (getattr(value, "is_cpu", False) and not value.ndim):
                shared[name] = float(value)
        columns |= {f"{name}/sum": sums for name, sums in self._sums.items()}
        self._steps.append(_Noted(ended, list(columns), torch.stack(list(columns.values())), shared))
        for sums in (self._returns, self._lengths, *self._sums.values()):
            sums.masked_fill_(ended, 0)

    def take(self) -> dict[str, np.ndarray]:
        """Waits for the device, and returns the episodes that ended since the last call, as a rollout holds them."""
        steps, self._steps = self._steps, []
        if not (ends := by_step(torch.stack([step.ended for step in steps]))):
            return {}
        picked = [steps[t].columns[:, slots] for t, slots in ends.items()]
        values = torch.cat([each.flatten() for each in picked]).cpu().split([each.numel() for each in picked])
        all_slots = torch.cat(list(ends.values())).cpu().split([len(slots) for slots in ends.values()])
        tables = []
        for t, slots, flat in zip(ends, all_slots, values, strict=True):
            table = {"step": np.full(len(slots), t), "slot": slots.numpy()}
            table |= zip(steps[t].names, flat.view(-1, len(slots)).double().numpy(), strict=True)
            tables.append(table | {name: np.full(len(slots), value) for name, value in steps[t].shared.items()})
        return join_episodes(tables)


def by_step(marked: Tensor) -> dict[int, Tensor]:
    """Returns the marked slots of each step of [T, B] that has any. It waits for the device."""
    slots = marked.nonzero()[:, 1].split(marked.sum(1).tolist())
    return {t: each for t, each in enumerate(slots) if len(each)}


def _numbers(info: Info, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if str(key).startswith("_") or key in _NO_SCORES:
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
