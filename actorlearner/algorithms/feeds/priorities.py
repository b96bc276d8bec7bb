"""Turns an algorithm's errors into priorities, and those into weights (Schaul et al. 2016)."""

import logging

import numpy as np
import torch
from torch import Tensor

from actorlearner.algorithms.feeds.buffer import Buffer
from actorlearner.algorithms.group import Group
from actorlearner.config.schema import ReplayConfig
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
_LEAST_ERROR = 1e-6
_APPEND = "Call sample.errors.append(error) once for each sample, with one number for each transition"


class Priorities:
    def __init__(self, config: ReplayConfig, group: Group) -> None:
        self._config = config
        self._group = group
        self.top = 1.0  # the priority of a new transition
        self.beta = config.priority_beta
        self._awaited: list[tuple[np.ndarray, list[Tensor]]] = []  # the serials and the errors of each sample
        self._has_warned = False

    def anneal(self, progress: float) -> None:
        self.beta = self._config.priority_beta + (1 - self._config.priority_beta) * progress

    def hand_out(
        self, buffer: Buffer, drawn: np.ndarray, errors: list[Tensor], sequences: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the importance weights of the places `drawn` [minibatches, N], flat, and awaits their `errors`.

        If they are one minibatch of whole `sequences`, that has the number of each step's sequence, [N].
        """
        if not buffer.tree:
            return np.ones(drawn.size, np.float32)
        self._awaited.append((buffer.serials(drawn.ravel()), errors))
        priorities = buffer.tree.weights.take(drawn)
        if sequences is not None:  # a step is drawn whenever any of its sequence is
            totals = np.bincount(sequences, priorities.ravel())
            priorities = (totals[sequences] / np.bincount(sequences)[sequences])[None]
        return ((priorities.min(1, keepdims=True) / priorities).ravel() ** self.beta).astype(np.float32)

    def settle(self, buffer: Buffer) -> None:
        """Sets the priorities of all that the ranks have learned from. Every rank calls it after each update."""
        for serials, sizes in self._group.gather(self._take_errors()):
            good = np.isfinite(sizes)
            if good.any():
                priorities = (sizes[good] + _LEAST_ERROR) ** self._config.priority_alpha
                buffer.prioritise(serials[good], priorities)
                self.top = max(self.top, float(priorities.max()))

    def _take_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns serials and the sizes of their errors. They are read at once, since that makes a GPU catch up."""
        awaited = self._awaited
        self._awaited = []
        given = [(serials, _joined(errors, len(serials))) for serials, errors in awaited if errors]
        if given:
            serials, errors = zip(*given, strict=True)
            return np.concatenate(serials), torch.cat(errors).abs().cpu().double().numpy()
        if awaited and not self._has_warned:
            self._has_warned = True
            log.warning(f"--prioritised has no effect, since the algorithm reports no errors. {_APPEND}.")
        return np.zeros(0, np.int64), np.zeros(0)


def _joined(errors: list[Tensor], count: int) -> Tensor:
    flat = [torch.as_tensor(each).detach().flatten() for each in errors]
    if (found := sum(map(len, flat))) != count:
        raise UsageError(
            f"--prioritised needs an error for each of a sample's {count} transitions, but the algorithm appended "
            f"{found}. {_APPEND}: for two critics, the mean of their errors' sizes."
        )
    return torch.cat(flat)
