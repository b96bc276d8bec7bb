"""Decides how a policy reads each leaf. The kind `name` is the class of that name in the file `name.py` here."""

import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces.observations import Leaf
from actorlearner.errors import UsageError, suggestion
from actorlearner.policy.encoders import ENCODER_NAMES, IMAGE_ENCODERS
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.image import Image, image_axes
from actorlearner.policy.inputs.table import Table

_RAW = "raw"


@cache
def kinds() -> dict[str, type[InputSpec]]:
    return {
        name: kind
        for _, name, _ in pkgutil.iter_modules(__path__)
        for title, kind in vars(import_module(f"{__name__}.{name}")).items()
        if title.lower() == name.replace("_", "") and isinstance(kind, type) and issubclass(kind, InputSpec)
    }


def rebuild(decisions: Mapping[str, Any], leaf: Leaf, frames: int = 1) -> InputSpec:
    """Undoes `InputSpec.describe`, for a leaf in which the env's back end stacks so many `frames`."""
    if (kind := kinds().get(str(decisions["kind"]))) is None:
        raise UsageError(f"the policy reads {leaf.name} as {decisions['kind']}, a kind that this code lacks.")
    return kind(leaf=leaf, **{name: value for name, value in decisions.items() if name != "kind"}).attached(frames)


def decide(leaves: Sequence[Leaf], config: PolicyConfig) -> list[InputSpec]:
    """Applies today's rules. Only a new policy meets them, so they may change without a version.

    A leaf with an image's shape is one if the options need an image. A module of the user's always gets it as one.
    """
    _check_chosen(leaves, config.observation_kinds)
    usual = [_decided(leaf, config.observation_kinds.get(leaf.key), config) for leaf in leaves]
    works_on_images = any(not str(step).lower().startswith("stack=") for step in config.transforms)
    needs_image = works_on_images or config.frozen_encoder is not None or config.encoder in list(IMAGE_ENCODERS)
    needs_image &= not any(isinstance(spec, Image) and not spec.leaf.critic_only for spec in usual)
    specs = []
    for leaf, spec in zip(leaves, usual, strict=True):
        has_own_reader = config.policy is not None or config.encoders.get(leaf.key, config.encoder) not in ENCODER_NAMES
        has_image_encoder = config.encoders.get(leaf.key) in list(IMAGE_ENCODERS)
        wants_image = (needs_image and not leaf.critic_only) or has_own_reader or has_image_encoder
        if wants_image and isinstance(spec, Table) and image_axes(leaf) and leaf.key not in config.observation_kinds:
            spec = Image.decide(leaf, config.normalise_observations)
        # Without normalisation a module of the user's scales its own input, unless that is a screen.
        if has_own_reader and not config.normalise_observations and not spec.attached(1).leaf.is_byte_screen:
            spec = spec.as_given()
        specs.append(spec)
    return specs


def _check_chosen(leaves: Sequence[Leaf], chosen: Mapping[str, object]) -> None:
    keys = [leaf.key for leaf in leaves]
    names = [*(name for name, kind in kinds().items() if kind.can_be_chosen), _RAW]
    for key, name in chosen.items():
        if key not in keys:
            hint = suggestion(key, keys)
            raise UsageError(f"--observation-kinds names {key!r}, but the observation has {', '.join(keys)}.{hint}")
        if name not in names:
            raise UsageError(f"--observation-kinds takes {', '.join(names)} for a key, not {name!r}.")


def _decided(leaf: Leaf, chosen: str | None, config: PolicyConfig) -> InputSpec:
    """Returns a leaf as the kind that the user has `chosen`, or else as the one that claims it."""
    claimants = (kind for kind in kinds().values() if kind.claims(leaf))
    kind = max(claimants, key=lambda kind: kind.priority, default=Table)
    if chosen == _RAW:
        return (Table if leaf.sizes else kind).decide(leaf, False).as_given()
    if chosen and leaf.is_padded and not kinds()[chosen].claims(leaf):
        raise UsageError(f"{leaf.name} varies in size, so --observation-kinds cannot make it {chosen!r}.")
    return (kinds()[chosen] if chosen else kind).decide(leaf, config.normalise_observations)
