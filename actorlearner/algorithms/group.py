"""Defines how learner ranks work together. Every rank makes the same calls in the same order."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from actorlearner.errors import RunFailed

Summable = TypeVar("Summable", np.ndarray, Tensor)


class Group:
    """A group of one, which is also the interface of several."""

    rank = 0
    size = 1

    def gather(self, value: object) -> list[Any]:
        """Returns every rank's value, which is plain data and NumPy arrays."""
        return [value]

    def all_reduce_sum(self, local: Summable) -> Summable:
        """Returns the sum of an array or a tensor over the ranks."""
        return local

    def all_reduce_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""

    def broadcast_in_place(self, tensors: Iterable[Tensor]) -> None:
        """Gives each tensor the value that it has on rank 0."""

    def use_device(self, device: torch.device) -> None:
        """Says where this rank learns, before any tensor there is summed."""

    def beat(self) -> None:
        """Tells the other ranks of progress. Cheap enough to call after every env step."""

    def broadcast(self, value: object) -> Any:
        """Returns rank 0's value."""
        return value

    def finish_rollout(self, needed: int) -> None:
        """Says that this rank has its rollout of this round. Once `needed` ranks have, the others are late."""

    def is_late(self) -> bool:
        return False

    def without_timeout(self) -> AbstractContextManager[None]:
        """Marks work that may take long without being stuck, such as reading or writing a checkpoint."""
        return nullcontext()


class RankLost(RunFailed):
    """Another rank is missing, dead or stuck."""
