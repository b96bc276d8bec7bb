"""Lets the collector fill its rollouts with tensors on a device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actorlearner.data.rollout import Array, Rollout, RolloutSpec
from actorlearner.policy.env_actions import TensorActions
from actorlearner.processes import hardware


class DeviceArrays:
    """Is the collector's `HostArrays` for a device."""

    def __init__(self, spec: RolloutSpec, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self.for_env = TensorActions(spec.actions, device).for_env

    def allocate(self) -> Rollout:
        device = self._device
        return self._spec.allocate().map(
            lambda array: torch.empty(array.shape, dtype=hardware.dtype(array.dtype, device), device=device)
        )

    def convert(self, array: Array) -> Tensor:
        return hardware.tensor(array, self._device)

    def concatenate(self, parts: Sequence[Array]) -> Tensor:
        return torch.cat([self.convert(part) for part in parts])

    def argwhere(self, marked: Tensor) -> Tensor:
        return marked.nonzero()
