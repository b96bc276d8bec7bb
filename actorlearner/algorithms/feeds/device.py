"""Moves arrays to the learner's device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from actorlearner.data.rollout import Array
from actorlearner.processes import hardware


class DeviceMover:
    """Moves arrays. On CUDA it pins and copies them on a stream of its own, beside the update that is running."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def moving(self) -> Iterator[Callable[[Array], Tensor]]:
        """Gives the function that moves one array or tensor. Its results may be used once the block has ended."""
        if self._stream is None:
            yield partial(hardware.tensor, where=self.device)
            return
        main = torch.cuda.current_stream(self.device)

        def move(array: Array) -> Tensor:
            if isinstance(array, Tensor) and array.device == self.device:  # from a tensor env
                return array
            with torch.cuda.stream(self._stream):
                moved = hardware.tensor(array, self.device)
            moved.record_stream(main)  # or its memory could be reused while the update reads it
            return moved

        yield move
        main.wait_stream(self._stream)
