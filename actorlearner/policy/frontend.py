"""Prepares raw observations in an actor, before they are stored: layout, transforms and the frozen encoder."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.config import loading
from actorlearner.config.schema import PolicyConfig, section
from actorlearner.data.rollout import Array
from actorlearner.data.spaces import MASK_PLACES
from actorlearner.data.spaces.observations import FAR, Arrangement, Leaf, channels_last
from actorlearner.errors import UsageError
from actorlearner.policy import custom, transforms
from actorlearner.policy.blueprint import Blueprint, Origin
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.image import Image, peak_of
from actorlearner.policy.inputs.table import Table
from actorlearner.policy.network import Branch
from actorlearner.policy.picks import Picks
from actorlearner.processes import hardware

_ORDER = {"CHW": (0, 2, 3, 1), "SHWC": (0, 2, 3, 1, 4)}


def explain(frontend: "Frontend", blueprint: Blueprint) -> Iterator[str]:
    """Yields lines that say how each observation key, after its transforms, the action and its mask are read."""
    spaces = blueprint.policy_spaces()
    for spec in frontend.specs:
        yield f"{spec.leaf.name}: {spec.explain()}" + ", for the critic only" * spec.leaf.critic_only
    yield from spaces.actions.explain()
    yield from Picks(blueprint.decisions["picks"], spaces.actions).explain()
    if spaces.mask:
        yield f"action mask: from {MASK_PLACES[spaces.mask]}"


class Frontend(nn.Module):
    """Transforms the images or, where there are none, every flat leaf. `specs` and `leaves` are what comes out.

    Leaves that only the critic sees are never transformed, come last in `leaves`, and may be left out of `prepare`.
    """

    def __init__(self, specs: Sequence[InputSpec], config: PolicyConfig, frozen: Callable[[Image], nn.Module] | None):
        super().__init__()
        specs = sorted(specs, key=lambda spec: spec.leaf.critic_only)
        acted_on = [spec for spec in specs if not spec.leaf.critic_only]
        images = [spec for spec in acted_on if spec.leaf.axes]
        if frozen and not images:
            raise UsageError("--frozen-encoder turns images into features, but the observation has no image.")
        self.steps = [transforms.parse(reference) for reference in config.transforms]
        changeable = [spec.leaf.key for spec in images or [spec for spec in acted_on if spec.is_flat]]
        self._changed = changeable if self.steps or frozen else []
        if self.steps and not changeable:
            raise UsageError(f"--transforms do not apply to {acted_on[0].name}. For memory, use --core.")
        computes = frozen or not all(isinstance(step, transforms.Stack) for step in self.steps)
        capped = [
            spec.leaf.key
            for spec in specs
            if spec.leaf.may_be_infinite and ((computes and spec.leaf.key in changeable) or not spec.is_standardised)
        ]
        self.arrange = Arrangement({spec.leaf.key: spec.leaf.axes for spec in specs if spec.leaf.axes}, capped)
        self.needs_torch = bool(self._changed)
        self.own = nn.ModuleList(step for step in self.steps if isinstance(step, nn.Module))
        self.frozen: nn.Module | None = None
        self.register_buffer("_place", torch.zeros(0), persistent=False)
        self._stacks: list[Leaf] = []
        self.specs = [self._trace(spec, frozen) for spec in specs]
        self.leaves = [spec.leaf for spec in self.specs]
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Frontend":
        return super().train(False)

    def blank_stacks(self, count: int) -> tuple[Tensor, ...]:
        device = self.get_buffer("_place").device
        return tuple(
            torch.zeros(count, *leaf.shape, dtype=hardware.dtype(leaf.dtype, device), device=device)
            for leaf in self._stacks
        )

    def prepare(
        self, raw: Mapping[str, Array], stacks: Sequence[Tensor], first: Array | None
    ) -> tuple[dict[str, Array], tuple[Tensor, ...]]:
        """Returns what a rollout stores, in arrays or in tensors as it was given, and the next frame stacks.

        `first` [N] says which observations start an episode, if any do.
        """
        on_host = isinstance(next(iter(raw.values())), np.ndarray)
        prepared: dict[str, Array] = (
            self.arrange(raw) if on_host else {key: self._arranged(key, x) for key, x in raw.items()}
        )
        if not self._changed:
            return prepared, ()
        device, pushed = self.get_buffer("_place").device, list[Tensor]()
        first = None if first is None else hardware.tensor(first, device)
        with torch.no_grad():
            for key in self._changed:
                x = torch.tensor(np.ascontiguousarray(prepared[key]), device=device) if on_host else prepared[key]
                for step in self.steps:
                    if isinstance(step, transforms.Stack):
                        pushed.append(
                            step.push(x if x.ndim == 4 else x.reshape(x.shape[0], -1), stacks[len(pushed)], first)
                        )
                        x = pushed[-1].to(x.dtype)
                    else:
                        x = step(x)
                x = self.frozen(x) if self.frozen else x
                prepared[key] = x.cpu().numpy() if on_host else x
        return prepared, tuple(pushed)

    def _arranged(self, key: str, x: Tensor) -> Tensor:
        """Does to a tensor what `arrange` does to an array."""
        axes = self.arrange.axes.get(key)
        x = torch.where(x.abs() == math.inf, x.sign() * FAR, x) if key in self.arrange.capped else x
        x = x[..., None] if axes == "HW" else x
        return x.permute(_ORDER[axes]).flatten(3) if axes in _ORDER else x

    @torch.no_grad()
    def _trace(self, spec: InputSpec, frozen: Callable[[Image], nn.Module] | None) -> InputSpec:
        """Finds what the steps make of an input, by running them."""
        spec = replace(spec, leaf=_laid_out(spec.leaf))
        if spec.leaf.key not in self._changed:
            return spec
        for step in self.steps:
            if isinstance(step, transforms.Stack):
                spec = replace(spec, leaf=_stacked(spec.leaf, step.frames))
                self._stacks.append(spec.leaf)
            else:
                spec = _after(step, spec)
        if frozen is None:
            return spec
        if not isinstance(spec, Image):
            raise UsageError(f"--frozen-encoder needs an image, but the transforms give the shape {spec.leaf.shape}.")
        self.frozen = self.frozen or frozen(spec).eval()
        return _after(self.frozen, spec)


def _stacked(leaf: Leaf, frames: int) -> Leaf:
    *sides, last = leaf.shape if len(leaf.shape) == 3 else (math.prod(leaf.shape),)
    leaf = replace(leaf, shape=(*sides, last * frames), frames=frames if leaf.axes else 1)
    leaf = replace(leaf, low=np.min(leaf.low), high=np.max(leaf.high))
    return replace(leaf, sizes=leaf.sizes * frames, starts=leaf.starts * frames)


def _after(step: Callable[[Tensor], Tensor], spec: InputSpec) -> InputSpec:
    leaf = spec.leaf
    result = step(torch.from_numpy(np.zeros((2, *leaf.shape), leaf.dtype)))
    if not isinstance(result, Tensor) or result.shape[:1] != (2,):
        raise UsageError(f"the transform {step} must turn a batch of {leaf.name} into a tensor of as many rows.")
    shape = tuple(result.shape[1:])
    image = leaf.axes is not None and len(shape) == 3
    frames = leaf.frames if image and shape[-1] == leaf.shape[-1] else 1
    dtype = result.numpy().dtype
    is_built_in = transforms.is_built_in(step)
    flags = dtype.kind == "b" or (spec.flags and is_built_in and dtype == leaf.dtype)
    if not is_built_in:  # nothing is declared of its values, except that they must be finite
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        leaf = replace(leaf, low=limits.min, high=limits.max)
    leaf = replace(leaf, shape=shape, dtype=dtype, axes="HWC" if image else None, frames=frames, sizes=(), starts=())
    if image and isinstance(spec, Image):
        peak = spec.divisor if spec.flags else spec.peak  # flags that are resized still lie from 0 to 1
        return replace(spec, leaf=leaf, flags=flags, peak=peak if is_built_in else peak_of(leaf))
    return Table(leaf, spec.normalise, flags)


def _laid_out(leaf: Leaf) -> Leaf:
    if not leaf.axes:
        return leaf
    shape = channels_last(np.zeros((1, *leaf.shape), leaf.dtype), leaf.axes).shape[1:]
    frames = leaf.shape[0] if leaf.axes == "SHWC" else leaf.frames
    leaf = replace(leaf, low=np.min(leaf.low), high=np.max(leaf.high))
    return replace(leaf, shape=shape, axes="HWC", frames=frames if shape[-1] % frames == 0 else 1)


class PretrainedEncoder(nn.Module):
    """Runs the user's module, which sees [N, C, H, W], with bytes scaled to 0..1."""

    def __init__(self, reference: object, image: Image) -> None:
        super().__init__()
        self.module = custom.build(reference, "frozen_encoder")
        self._peak = image.peak

    def forward(self, images: Tensor) -> Tensor:
        planes = images.permute(0, 3, 1, 2).float().contiguous()
        features = self.module(planes / self._peak if images.dtype == torch.uint8 else planes)
        if not isinstance(features, Tensor):
            raise UsageError(f"the frozen encoder must return a tensor, not a {type(features).__name__}.")
        return features.flatten(1).float()


class EarlierRunEncoder(nn.Module):
    """Runs an earlier run's normaliser and encoder."""

    def __init__(self, origin: Origin, image: Image) -> None:
        super().__init__()
        leaf = image.leaf
        if list(leaf.shape) != origin["shape"]:
            raise UsageError(
                f"the frozen encoder was trained on images of shape {tuple(origin['shape'])}, but {leaf.name} has "
                f"{leaf.shape}. Match it with --transforms."
            )
        config = section(PolicyConfig, loading.restore(origin["options"]))
        image = replace(image, **origin["input"])
        self.input = image.normaliser()
        self.branch = Branch(origin["encoder"], [image], config, origin["alone"])

    def forward(self, images: Tensor) -> Tensor:
        return self.branch({self.branch.keys[0]: self.input(images)})


def frontend_of(blueprint: Blueprint) -> Frontend:
    frozen: Callable[[Image], nn.Module] | None = None
    if blueprint.origin:
        frozen = partial(EarlierRunEncoder, blueprint.origin)
    elif blueprint.config.frozen_encoder is not None:
        frozen = partial(PretrainedEncoder, blueprint.config.frozen_encoder)
    return Frontend(blueprint.input_specs(), blueprint.config, frozen)
