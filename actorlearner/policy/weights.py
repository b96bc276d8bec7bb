"""Packs a module's weights and buffers into one block of bytes, for the way from a learner to its actors."""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.errors import RunFailed
from actorlearner.policy.encoders import CNN
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware


class Weights:
    def __init__(self, modules: Iterable[nn.Module], dtypes: dict[Tensor, torch.dtype] | None = None) -> None:
        """Covers what each of `modules` holds itself, not its children. `dtypes` has the tensors that are cast."""
        self._places = [
            (module, name)
            for module in modules
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        ]
        self._layout = []
        self.size = 0
        for tensor in self._tensors():
            dtype = (dtypes or {}).get(tensor, tensor.dtype)
            # In memory order, so that channels-last weights are copied and not rearranged.
            strides = torch.empty_like(tensor, device="meta").stride()
            self._layout.append((self.size, dtype, tuple(tensor.shape), strides))
            self.size += -(-tensor.numel() * dtype.itemsize // 16) * 16
        self.fingerprint = hashlib.sha256(repr(self._layout).encode()).hexdigest()[:16]
        self._staged: tuple[Tensor, list[Tensor]] | None = None
        self._pinned: list[tuple[weakref.ref, object]] = []

    @torch.no_grad()
    def snapshot(self) -> Callable[[], np.ndarray]:
        """Copies the weights. On a GPU the copy goes on behind the caller, and the result waits for it."""
        block, views = self._stage()
        _copy(views, self._tensors())
        if not block.is_cuda:
            return block.to("cpu", copy=True).numpy
        host = torch.empty(self.size, dtype=torch.uint8, pin_memory=True).copy_(block, non_blocking=True)
        copied = torch.cuda.current_stream(block.device).record_event()
        array = host.numpy()
        # These are freed here, since freeing calls CUDA, which from the queuer's thread would disturb a graph capture.
        self._pinned = [each for each in self._pinned if each[0]() is not None] + [(weakref.ref(array), (host, copied))]

        def wait() -> np.ndarray:
            with hardware.CAPTURE_LOCK:
                copied.synchronize()
            return array

        return wait

    @torch.no_grad()
    def load(self, block: np.ndarray) -> None:
        if not isinstance(block, np.ndarray) or block.dtype != np.uint8 or block.shape != (self.size,):
            raise RunFailed("the learner's weights do not fit this policy. Use the same code on both sides.")
        staged, views = self._stage()
        staged.copy_(torch.from_numpy(block))
        _copy(self._tensors(), views)

    def _stage(self) -> tuple[Tensor, list[Tensor]]:
        """Returns a block on the tensors' device, and their places in it."""
        if self._staged is None:
            block = torch.zeros(self.size, dtype=torch.uint8, device=self._tensors()[0].device)
            self._staged = block, self._views(block)
        return self._staged

    def _tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def _views(self, block: Tensor) -> list[Tensor]:
        if not self.size:
            return [torch.empty(shape) for _, _, shape, _ in self._layout]
        return [
            block.view(dtype).as_strided(shape, strides, start // dtype.itemsize)
            for start, dtype, shape, strides in self._layout
        ]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies with one call for each pair of dtypes, since torch fuses only lists that have one."""
    groups = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class NamedWeights:
    """Holds the weights of a run's policies, which travel together."""

    def __init__(self, parts: Mapping[str, Weights]) -> None:
        self._parts = parts
        self.fingerprint = " ".join(part.fingerprint for part in parts.values())

    def snapshot(self) -> Callable[[], dict[str, np.ndarray]]:
        copies = {name: part.snapshot() for name, part in self._parts.items()}
        return lambda: {name: copy() for name, copy in copies.items()}

    def load(self, blocks: Mapping[str, np.ndarray]) -> None:
        for name, part in self._parts.items():
            part.load(blocks[name])


def synced_weights(policy: Policy, precision: torch.dtype | None = None, cast: bool = False) -> Weights:
    """Returns what learning changes. CNNs travel in the learner's `precision`, and `cast` also stores them in it."""
    dtypes: dict[Tensor, torch.dtype] = {
        p: precision or policy.precision
        for part in policy.network.modules()
        if isinstance(part, CNN)
        for p in part.parameters()
    }
    if cast:
        for parameter, dtype in dtypes.items():
            parameter.data = parameter.data.to(dtype)
    fixed = set(policy.frontend.modules())
    return Weights([module for module in policy.modules() if module not in fixed], dtypes)


def fixed_weights(policy: Policy) -> Weights:
    """Returns the front end with any frozen encoder, which goes to each actor once."""
    return Weights(policy.frontend.modules())


def whole_weights(policy: Policy) -> Weights:
    """Returns all that a plain policy holds, for one that is sent once and never changes."""
    return Weights(policy.modules())
