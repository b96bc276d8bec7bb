"""Moves arrays to the learner's device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware


class DeviceMover:
    """Moves arrays. On CUDA it pins and copies them on a stream of its own, beside the update that is running."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def moving(self) -> Iterator[Callable[[np.ndarray], Tensor]]:
        """Gives the function that moves one array. Its results may be used once the block has ended."""
        if self._stream is None:
            yield torch.from_numpy if self.device.type == "cpu" else partial(hardware.tensor, where=self.device)
            return
        main = torch.cuda.current_stream(self.device)

        def move(array: np.ndarray) -> Tensor:
            moved = torch.from_numpy(np.ascontiguousarray(array)).pin_memory().to(self.device, non_blocking=True)
            moved.record_stream(main)  # or its memory could be reused while the update reads it
            return moved

        with torch.cuda.stream(self._stream):
            yield move
        main.wait_stream(self._stream)
