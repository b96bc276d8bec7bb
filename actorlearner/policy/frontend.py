"""Prepares raw observations in an actor, before they are stored: layout, transforms and the frozen encoder."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.config.schema import PolicyConfig
from actorlearner.errors import UsageError, suggestion
from actorlearner.policy import transforms
from actorlearner.policy.encoders import ENCODER_NAMES, IMAGE_ENCODERS
from actorlearner.policy.heads import HEADS, Head
from actorlearner.spaces import MASK_PLACES, Spaces
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.arrangement import FAR, Arrangement, channels_last
from actorlearner.spaces.kinds import image_axes
from actorlearner.spaces.observations import Leaf, SequenceLeaf

Observations = dict[str, np.ndarray]
# One entry for each frame stack. Empty before the first step.
History = tuple[np.ndarray, ...]
_ORDER = {"CHW": (0, 2, 3, 1), "SHWC": (0, 2, 3, 1, 4)}


def understood(spaces: Spaces, config: PolicyConfig) -> Spaces:
    """Returns an env's spaces as a policy with these options sees them.

    A leaf with an image's shape is one if the options need an image. A module of the user's always gets it as one.
    """
    spaces = _with_critic_only(spaces, config.critic_only)
    seen = spaces.understood(config.input_rules, config.observation_kinds)
    works_on_images = any(not str(step).lower().startswith("stack=") for step in config.transforms)
    needs_image = works_on_images or config.frozen_encoder is not None or config.encoder in list(IMAGE_ENCODERS)
    needs_image &= not any(leaf.axes for leaf in seen.actor_leaves)
    images = {}
    for leaf in filter(image_axes, spaces.leaves):
        has_image_encoder = config.encoders.get(leaf.key) in list(IMAGE_ENCODERS)
        if (needs_image and not leaf.critic_only) or _has_custom_reader(leaf, config) or has_image_encoder:
            images[leaf.key] = "image"
    seen = spaces.understood(config.input_rules, images | config.observation_kinds)
    if not config.normalise_observations:  # then a module of the user's scales its own input, unless that is a screen
        own = [leaf for leaf in seen.leaves if _has_custom_reader(leaf, config) and not leaf.is_byte_screen]
        seen.leaves = [replace(leaf, raw=True) if leaf in own else leaf for leaf in seen.leaves]
    if HEADS.get(str(config.distribution), Head).stays_in_bounds:
        seen.actions = Actions(seen.action_space, config.input_rules, any_finite_bound=True)
    return seen


def _with_critic_only(spaces: Spaces, keys: Sequence[str]) -> Spaces:
    """Marks the leaves that `keys` name, and those nested under them."""
    marked, known = copy(spaces), [leaf.key for leaf in spaces.leaves]
    for key in keys:
        if not (named := [each for each in known if f"{each}/".startswith(f"{key}/")]):
            hint = suggestion(key, known)
            raise UsageError(f"--critic-only names {key!r}, but the observation has {', '.join(known)}.{hint}")
        marked.leaves = [replace(leaf, critic_only=True) if leaf.key in named else leaf for leaf in marked.leaves]
    if not marked.actor_leaves:
        raise UsageError("--critic-only names all of the observation, and leaves nothing to act on.")
    return marked


def _has_custom_reader(leaf: Leaf, config: PolicyConfig) -> bool:
    return config.policy is not None or config.encoders.get(leaf.key, config.encoder) not in ENCODER_NAMES


def explain(frontend: "Frontend", spaces: Spaces) -> Iterator[str]:
    """Yields lines that say how each observation key, after its transforms, the action and its mask are understood."""
    for leaf in frontend.leaves:
        yield f"{leaf.name}: {leaf.explain(frontend.normalise)}" + ", for the critic only" * leaf.critic_only
    yield from spaces.actions.explain()
    if spaces.mask:
        yield f"action mask: from {MASK_PLACES[spaces.mask]}"


class Frontend(nn.Module):
    """Transforms the images or, where there are none, every leaf but sequences. `leaves` is what comes out.

    Leaves that only the critic sees are never transformed, come last in `leaves`, and may be left out of `prepare`.
    """

    def __init__(self, leaves: Sequence[Leaf], config: PolicyConfig, frozen: Callable[[Leaf], nn.Module] | None):
        super().__init__()
        leaves = sorted(leaves, key=lambda leaf: leaf.critic_only)
        acted_on = [leaf for leaf in leaves if not leaf.critic_only]
        images = [leaf for leaf in acted_on if leaf.axes]
        if frozen and not images:
            raise UsageError("--frozen-encoder turns images into features, but the observation has no image.")
        self.normalise = config.normalise_observations
        self.steps = [transforms.parse(reference) for reference in config.transforms]
        changeable = images or [leaf for leaf in acted_on if not isinstance(leaf, SequenceLeaf)]
        self._changed = [leaf.key for leaf in changeable] if self.steps or frozen else []
        if self.steps and not changeable:
            raise UsageError("--transforms do not apply to a Sequence. For memory, use --core.")
        computes = frozen or not all(isinstance(step, transforms.Stack) for step in self.steps)
        capped = [
            leaf.key
            for leaf in leaves
            if leaf.may_be_infinite and ((computes and leaf in changeable) or not leaf.is_normalised(self.normalise))
        ]
        self.arrange = Arrangement({leaf.key: leaf.axes for leaf in leaves if leaf.axes}, capped)
        self.needs_torch = bool(self._changed)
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
        prepared = self.arrange(obs)
        if not self._changed:
            return prepared, ()
        device = self.get_buffer("_place").device
        earlier = iter(history)
        stacks = []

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

    def prepare_tensors(
        self, obs: Mapping[str, Tensor], push: Callable[[transforms.Stack, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Does what `prepare` does, in torch alone. `push` keeps the stacks."""
        prepared = dict(obs)
        for key in (leaf.key for leaf in self.leaves if leaf.key in obs):
            x, axes = self.capped(key, obs[key]), self.arrange.axes.get(key)
            x = x[..., None] if axes == "HW" else x
            x = x.permute(_ORDER[axes]).flatten(3) if axes in _ORDER else x
            prepared[key] = self.transform(key, x, push)
        return prepared

    def capped(self, key: str, x: Tensor) -> Tensor:
        """Replaces infinite readings as `prepare` does, in torch."""
        return torch.where(x.abs() == math.inf, x.sign() * FAR, x) if key in self.arrange.capped else x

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
            leaf = _stacked(leaf, step.frames) if isinstance(step, transforms.Stack) else _after(step, leaf)
        if frozen is None:
            return leaf
        self.frozen = self.frozen or frozen(leaf).eval()
        return _after(self.frozen, leaf)


def _stacked(leaf: Leaf, frames: int) -> Leaf:
    *sides, last = leaf.shape if len(leaf.shape) == 3 else (math.prod(leaf.shape),)
    leaf = replace(leaf, shape=(*sides, last * frames), frames=frames if leaf.axes else 1)
    leaf = replace(leaf, low=np.min(leaf.low), high=np.max(leaf.high))
    return replace(leaf, sizes=leaf.sizes * frames, starts=leaf.starts * frames)


def _after(step: Callable[[Tensor], Tensor], leaf: Leaf) -> Leaf:
    result = step(torch.from_numpy(np.zeros((2, *leaf.shape), leaf.dtype)))
    if not isinstance(result, Tensor) or result.shape[:1] != (2,):
        raise UsageError(f"the transform {step} must turn a batch of {leaf.name} into a tensor of as many rows.")
    shape = tuple(result.shape[1:])
    image = leaf.axes is not None and len(shape) == 3
    frames = leaf.frames if image and shape[-1] == leaf.shape[-1] else 1
    dtype = result.numpy().dtype
    if not transforms.is_built_in(step):  # nothing is declared of its values, except that they must be finite
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        leaf = replace(leaf, low=limits.min, high=limits.max)
    return replace(leaf, shape=shape, dtype=dtype, axes="HWC" if image else None, frames=frames, sizes=(), starts=())


def _laid_out(leaf: Leaf) -> Leaf:
    if not leaf.axes:
        return leaf
    shape = channels_last(np.zeros((1, *leaf.shape), leaf.dtype), leaf.axes).shape[1:]
    frames = leaf.shape[0] if leaf.axes == "SHWC" else leaf.frames
    leaf = replace(leaf, low=np.min(leaf.low), high=np.max(leaf.high))
    return replace(leaf, shape=shape, axes="HWC", frames=frames if shape[-1] % frames == 0 else 1)
