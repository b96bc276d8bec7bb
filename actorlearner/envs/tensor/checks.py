"""Checks what a tensor env gives. Shapes are checked at once, and values on the device, to be read later."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from actorlearner.data.spaces.observations import Leaf
from actorlearner.errors import EnvFault
from actorlearner.processes import hardware

log = logging.getLogger(__name__)
_MOST_FAULTS = 10
NO_TENSOR = "{} is a {}, but a tensor env gives torch tensors. For an env in NumPy, drop --env-backend tensor."


class Checks:
    """Notes for each slot what was wrong with it. A `problem` ends the run, and a `fault` costs a step."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._device = device
        self._problems: dict[str, list[Tensor]] = defaultdict(list)
        self._faults: dict[str, list[Tensor]] = defaultdict(list)
        self._bounds: dict[str, list[Tensor]] = {}
        self._told_of_device = False

    def tensor(self, value: object, name: str, shape: Sequence[int] = ()) -> Tensor:
        """Returns a batch of `shape` on the device. It may still be the env's own buffer."""
        if not isinstance(value, Tensor):
            raise EnvFault(NO_TENSOR.format(name, type(value).__name__))
        if value.shape != (whole := (self._size, *shape)):
            if tuple(shape) not in ((), (1,)) or value.shape not in ((self._size,), (self._size, 1)):
                raise EnvFault(f"{name} has shape {tuple(value.shape)}, but should have {whole}.")
            value = value.reshape(whole)
        if value.device != self._device:
            if not self._told_of_device:
                log.warning(
                    f"{name} is on {value.device} and the learner on {self._device}, so each step is copied. "
                    "Make the env on the `device` that its factory is given."
                )
            self._told_of_device = True
            value = value.to(self._device)
        return value

    def leaf(self, leaf: Leaf, observations: object, rows: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns a leaf's values, fit for a network, and which slots had a faulty float. Only `rows` count."""
        name = leaf.name if rows is None else f"the final {leaf.name}"
        given = self.tensor(leaf.pick(observations), name, leaf.shape)
        values = given.to(hardware.dtype(leaf.dtype, self._device))
        if values.is_floating_point():
            faulty = self._faulty(leaf, values)
            return values.masked_fill(faulty, 0), self.fault(f"{name} is not finite.", self._slots(faulty, rows))
        if values.dtype != given.dtype:
            problem = f"{name} holds {given.dtype} values that do not fit its space's {leaf.dtype}."
            self.problem(problem, self._slots(values != given, rows))
        if leaf.sizes:  # one outside would end the process in a GPU's kernel
            first = np.reshape(leaf.starts, leaf.shape)
            inside = values.clamp(*self._limits(leaf, first, first + np.reshape(leaf.sizes, leaf.shape) - 1))
            self.problem(f"{name} lies outside its space.", self._slots(inside != values, rows))
            values = inside
        return values, None

    def problem(self, text: str, slots: Tensor) -> None:
        self._problems[text].append(slots)

    def fault(self, text: str, slots: Tensor) -> Tensor:
        self._faults[text].append(slots)
        return slots

    def take(self) -> list[str]:
        """Raises the first problem since the last call, or returns the faults. It waits for the device."""
        for problem in _found(self._problems):
            raise EnvFault(problem)
        return _found(self._faults)[:_MOST_FAULTS]

    def _faulty(self, leaf: Leaf, values: Tensor) -> Tensor:
        """Does what `Leaf.faulty` does, with fewer kernels for the usual bounds."""
        if not leaf.may_be_infinite:
            return ~values.isfinite()
        if np.isneginf(leaf.low).all() and np.isposinf(leaf.high).all():
            return values.isnan()
        low, high = self._limits(leaf, leaf.low, leaf.high)
        return ~(values.isfinite() | (values == low) | (values == high))

    def _limits(self, leaf: Leaf, low: ArrayLike, high: ArrayLike) -> list[Tensor]:
        if leaf.key not in self._bounds:
            self._bounds[leaf.key] = [hardware.tensor(np.array(x, leaf.dtype), self._device) for x in (low, high)]
        return self._bounds[leaf.key]

    def _slots(self, entries: Tensor, rows: Tensor | None) -> Tensor:
        slots = entries.reshape(self._size, -1).any(1)
        return slots if rows is None else slots & rows


def _found(noted: dict[str, list[Tensor]]) -> list[str]:
    """Returns a line for each step at which something was noted, and forgets the notes."""
    lines = []
    for text, steps in noted.items():
        slots = torch.stack(steps).cpu().numpy()
        lines += [f"env {slot}: {text}" for slot in slots[slots.any(1)].argmax(1)]
    noted.clear()
    return lines
