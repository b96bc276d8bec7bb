"""Turns a policy's flat actions into an env's, on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from actorlearner import hardware
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.description import Path, walk


class TensorActions:
    """Does what `Actions.for_env` does, in torch. Its results are new tensors, which an env may keep or change."""

    def __init__(self, actions: Actions, device: torch.device) -> None:
        self._actions = actions
        self._device = device
        self._constants: dict[Path, list[Tensor]] = {}
        part: Any
        for path, part in walk(actions.space, declared=True):
            if path in actions.affine:
                wide = np.float32 if part.dtype == np.float32 else np.float64
                arrays = [np.array(array, wide) for array in (*actions.affine[path], part.low, part.high)]
            else:
                arrays = [np.array(getattr(part, "start", 0), np.int64)]
            self._constants[path] = [hardware.tensor(array, device) for array in arrays]

    def for_env(self, actions: Mapping[str, Tensor]) -> Any:
        return self._nest(self._actions.space, (), actions)

    def _nest(self, space: Any, path: Path, actions: Mapping[str, Tensor]) -> Any:
        if path not in self._constants:
            if isinstance(space, spaces.Dict):
                return {key: self._nest(part, (*path, key), actions) for key, part in space.items()}
            return tuple(self._nest(part, (*path, index), actions) for index, part in enumerate(space))
        columns, dtype = self._actions.columns[path], hardware.dtype(space.dtype, self._device)
        if path not in self._actions.affine:
            return (actions["discrete"][:, columns].reshape(-1, *space.shape) + self._constants[path][0]).to(dtype)
        centre, half_range, low, high = self._constants[path]
        values = torch.addcmul(centre, half_range, actions["continuous"][:, columns].reshape(-1, *space.shape))
        return (values if dtype.is_floating_point else values.round()).clamp(low, high).to(dtype)
