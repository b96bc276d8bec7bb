"""What an actor does to raw observations before it stores them: layout, transforms and the frozen encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.errors import UsageError
from actorlearner.policy import transforms
from actorlearner.spaces.observations import Leaf

Observations = dict[str, np.ndarray]
# One entry for each frame stack. Empty before the first step.
History = tuple[np.ndarray, ...]


class Frontend(nn.Module):
    """Transforms apply to the images or, where there are none, to every leaf. `leaves` is what comes out."""

    def __init__(self, leaves: Sequence[Leaf], references: Sequence[Any], frozen: Callable[[Leaf], nn.Module] | None):
        super().__init__()
        images = [leaf for leaf in leaves if leaf.axes]
        if frozen and not images:
            raise UsageError("--frozen-encoder turns images into features, but the observation has no image.")
        self._raw = list(leaves)
        self.steps = [transforms.parse(reference) for reference in references]
        self._changed = [leaf.key for leaf in images or leaves] if self.steps or frozen else []
        self.own = nn.ModuleList(step for step in self.steps if isinstance(step, nn.Module))
        self.frozen: nn.Module | None = None
        self.register_buffer("_place", torch.zeros(0), persistent=False)
        self.leaves = [self._trace(_laid_out(leaf), frozen) for leaf in leaves]
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Frontend":
        return super().train(False)

    def prepare(
        self, obs: Mapping[str, np.ndarray], history: History, fresh: np.ndarray
    ) -> tuple[Observations, History]:
        """Returns what a rollout stores. `fresh` [N] says which observations are the first of their episode."""
        prepared = dict(obs)
        for leaf in self._raw:
            if leaf.axes:
                prepared[leaf.key] = _channels_last(obs[leaf.key], leaf.axes)
        if not self._changed:
            return prepared, ()
        device, earlier, stacks = self.get_buffer("_place").device, iter(history), []

        def push(step: transforms.Stack, new: Tensor) -> Tensor:
            before = torch.as_tensor(next(earlier), device=device) if history else None
            stack = step.push(new, before, torch.from_numpy(fresh))
            stacks.append(stack.cpu().numpy())
            return stack

        with torch.no_grad():
            for key in self._changed:
                x = torch.tensor(np.ascontiguousarray(prepared[key]), device=device)
                prepared[key] = self.transform(key, x, push).cpu().numpy()
        return prepared, tuple(stacks)

    def transform(self, key: str, x: Tensor, push: Callable[[transforms.Stack, Tensor], Tensor]) -> Tensor:
        """Runs one channels-last leaf through the transforms and the frozen encoder. `push` keeps the stacks."""
        if key not in self._changed:
            return x
        for step in self.steps:
            if isinstance(step, transforms.Stack):
                x = push(step, x if x.ndim == 4 else x.reshape(x.shape[0], -1))
            else:
                x = step(x)
        return self.frozen(x) if self.frozen else x

    @torch.no_grad()
    def _trace(self, leaf: Leaf, frozen: Callable[[Leaf], nn.Module] | None) -> Leaf:
        """Finds what the steps make of a leaf, by running them."""
        if leaf.key not in self._changed:
            return leaf
        for step in self.steps:
            if isinstance(step, transforms.Stack):
                shape, n = leaf.shape if len(leaf.shape) == 3 else (int(np.prod(leaf.shape)),), step.frames
                sizes = {"sizes": leaf.sizes * n, "starts": leaf.starts * n}
                leaf = replace(leaf, shape=(*shape[:-1], shape[-1] * n), frames=n if leaf.axes else 1, **sizes)  # type: ignore[arg-type]
            else:
                leaf = _after(step, leaf)
        if frozen is None:
            return leaf
        self.frozen = self.frozen or frozen(leaf).eval()
        return _after(self.frozen, leaf)


def _after(step: Callable[[Tensor], Tensor], leaf: Leaf) -> Leaf:
    result = step(torch.from_numpy(np.zeros((2, *leaf.shape), leaf.dtype)))
    if not isinstance(result, Tensor) or result.shape[:1] != (2,):
        raise UsageError(f"the transform {step} must turn a batch of {leaf.name} into a tensor of as many rows.")
    shape = tuple(result.shape[1:])
    image = leaf.axes is not None and len(shape) == 3
    frames = leaf.frames if image and shape[-1] == leaf.shape[-1] else 1
    return Leaf(leaf.key, shape, result.numpy().dtype, leaf.path, "HWC" if image else None, frames=frames)


def _laid_out(leaf: Leaf) -> Leaf:
    if not leaf.axes:
        return leaf
    shape = _channels_last(np.zeros((1, *leaf.shape), leaf.dtype), leaf.axes).shape[1:]
    frames = leaf.shape[0] if leaf.axes == "SHWC" else leaf.frames
    return replace(leaf, shape=shape, axes="HWC", frames=frames if shape[-1] % frames == 0 else 1)


def _channels_last(images: np.ndarray, axes: str) -> np.ndarray:
    if axes == "HW":
        return images[..., None]
    if axes == "CHW":  # plane by plane: far faster than a copy of the transposed view
        return np.stack([images[:, channel] for channel in range(images.shape[1])], -1)
    if axes == "SHWC":
        return np.concatenate([images[:, frame] for frame in range(images.shape[1])], -1)
    return images
