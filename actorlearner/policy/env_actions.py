"""Turns a policy's flat actions into an env's in torch alone, for tensor envs and exports."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.description import Path
from actorlearner.processes import hardware


class TensorActions:
    """Does what `Actions.for_env` does. Its results are new tensors, which an env may keep or change."""

    def __init__(self, actions: Actions, device: torch.device) -> None:
        self._actions = actions
        self._device = device
        self.spaces = actions.parts
        self._constants: dict[Path, list[Tensor]] = {}
        for path, part in self.spaces.items():
            if isinstance(part, spaces.Box):
                # Some runtimes have no float64, so it is used only where the space needs it.
                wide = np.float32 if part.dtype == np.float32 else np.float64
                arrays = [np.array(array, wide) for array in (*actions.affine[path], part.low, part.high)]
            else:
                arrays = [np.array(getattr(part, "start", 0), np.int64)]
            self._constants[path] = [hardware.tensor(array, device) for array in arrays]

    def parts(self, actions: Mapping[str, Tensor]) -> Iterator[tuple[Path, Tensor]]:
        """Yields each part of the action inside its space, as floats or as int64."""
        for path, space in self.spaces.items():
            columns, shape = self._actions.columns[path], (-1, *(space.shape or ()))
            if not isinstance(space, spaces.Box):
                yield path, actions["discrete"][:, columns].reshape(shape) + self._constants[path][0]
                continue
            centre, half_range, low, high = self._constants[path]
            values = centre + half_range * actions["continuous"][:, columns].reshape(shape).to(centre.dtype)
            if np.dtype(space.dtype).kind == "f":
                yield path, values.maximum(low).minimum(high)
            else:
                yield path, values.round().maximum(low).minimum(high).long()

    def for_env(self, actions: Mapping[str, Tensor]) -> object:
        parts = {
            path: values.to(hardware.dtype(self.spaces[path].dtype, self._device))
            for path, values in self.parts(actions)
        }
        return self._actions.nest(parts.__getitem__, self._actions.space)
