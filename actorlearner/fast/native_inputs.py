"""Lays observations out as rows of floats, and tells the kernels how to normalise them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.categories import OneHot
from actorlearner.policy.inputs.entities import Entities, NormalisedEntities
from actorlearner.policy.inputs.image import CentredScreen, NormalisedImage
from actorlearner.policy.normalisers import Input, Normalised
from actorlearner.policy.policy import Policy

_EXACT_INTEGERS = 2**24  # in float32
_WIDEST_WRITTEN_OUT = 16  # beyond so many values, a one-hot input is faster looked up than multiplied
_NORMALISERS = (Input, Normalised, NormalisedImage, CentredScreen, NormalisedEntities)


class Span(NamedTuple):
    """Stands for neighbouring inputs of a first layer: features, or a one-hot vector whose index is one."""

    size: int
    one_hot: bool = False


class _LeafColumns:
    """Holds one leaf's place in a row. A normaliser that the kernels lack runs in torch, and they take its results."""

    def __init__(self, spec: InputSpec, normaliser: Input, first: int) -> None:
        self.spec = spec
        self.normaliser = normaliser
        self.in_torch = not _is_known(normaliser)
        self.is_silent = normaliser.is_silent  # and then it takes one column, of zeros
        self.first = first
        self.count = 1 if self.is_silent else math.prod(spec.shape if self.in_torch else spec.leaf.shape)
        self.origin: np.ndarray | None = None  # if some entries lie far from zero

    def spans(self, looks_up: bool) -> list[Span]:
        if isinstance(self.normaliser, OneHot) and not self.in_torch:
            return [Span(size, looks_up and size > _WIDEST_WRITTEN_OUT) for size in self.normaliser.sizes]
        return [Span(self.spec.shape[-1] - 1 if isinstance(self.spec, Entities) else self.count)]

    def features(self, looks_up: bool) -> dict[str, np.ndarray]:
        """Returns its part of the arrays of `Inputs`, but for the running statistics. Of a set, that is one entity."""
        spans = self.spans(looks_up)
        counts = [1 if span.one_hot else span.size for span in spans]
        count = sum(counts)
        table: dict[str, np.ndarray] = {
            "source": self.first + np.arange(count) % self.count,
            "encoding": np.full(count, CONSTANTS["SCALED"]),
            "offset": np.zeros(count, np.float32),
            "scale": np.ones(count, np.float32),
            "limit": np.full(count, np.inf, np.float32),
        }
        if self.in_torch:
            return table
        if isinstance(self.normaliser, OneHot):
            columns = np.repeat(np.arange(len(spans)), counts)
            table["source"] = self.first + columns
            table["encoding"][~np.repeat([span.one_hot for span in spans], counts)] = CONSTANTS["ONE_HOT"]
            table["offset"][:] = np.concatenate([np.arange(each) for each in counts])
            table["offset"] += np.ravel(self.spec.leaf.starts)[columns]
        elif isinstance(self.normaliser, Normalised):
            table["limit"][:] = self.where_normalised(np.float32(self.normaliser.limit), np.inf)[:count]
        else:
            table["scale"][:] = self.normaliser.factor
        return table

    def where_normalised(self, values: np.ndarray | np.float32, otherwise: float) -> np.ndarray:
        """Returns `values` flat, with `otherwise` for the columns of an entity that stay as they are given."""
        if isinstance(self.normaliser, NormalisedEntities):
            return np.where(self.normaliser.as_given.numpy(), otherwise, values)
        return values.ravel()

    def columns(self, values: np.ndarray | Tensor, shape: tuple[int, ...]) -> np.ndarray:
        if self.in_torch:
            values = self.normaliser(torch.as_tensor(values).flatten(0, len(shape) - 1))
        array = values.numpy() if isinstance(values, Tensor) else values
        if self.origin is not None:
            array = array.reshape(-1, len(self.origin)) - self.origin
        return array.reshape(*shape, -1)


def _is_known(normaliser: Input) -> bool:
    if type(normaliser) is OneHot:
        return int(normaliser.offsets.abs().max()) + normaliser.shape[0] < _EXACT_INTEGERS
    return type(normaliser) in _NORMALISERS


class NativeInputs:
    """Joins all of a policy's leaves into one row for each observation, from which each branch reads its own."""

    def __init__(self, policy: Policy) -> None:
        self._leaves: dict[str, _LeafColumns] = {}
        self.columns = 0
        for spec in policy.specs:
            leaf = _LeafColumns(spec, policy.input_of[spec.leaf.key], self.columns)
            self._leaves[spec.leaf.key] = leaf
            self.columns += leaf.count
        self._structs: dict[tuple[tuple[str, ...], bool], Struct] = {}
        # Each normaliser that has statistics, with the offsets and the scales that a struct has for them.
        self._followed: list[tuple[_LeafColumns, Normalised, np.ndarray, np.ndarray]] = []

    def spec(self, key: str) -> InputSpec:
        return self._leaves[key].spec

    def first_column(self, key: str) -> int:
        return self._leaves[key].first

    def is_silent(self, key: str) -> bool:
        return self._leaves[key].is_silent

    def holds_flags(self, key: str) -> bool:
        """Says whether a leaf's values are 0 or 1, and reach the network as they are."""
        leaf = self._leaves[key]
        return leaf.spec.flags and type(leaf.normaliser) is Input and leaf.normaliser.factor == 1

    def spans(self, keys: Sequence[str]) -> list[Span]:
        """Returns how a first layer that looks wide one-hot inputs up takes these leaves."""
        joined: list[Span] = []
        for span in (span for key in keys for span in self._leaves[key].spans(looks_up=True)):
            if joined and not (span.one_hot or joined[-1].one_hot):
                joined[-1] = Span(joined[-1].size + span.size)
            else:
                joined.append(span)
        return joined

    def struct(self, keys: Sequence[str], looks_up: bool = False) -> Struct:
        """Describes the features of some leaves. They are right once `refresh` has been called."""
        name = tuple(keys), looks_up
        if name not in self._structs:
            self._structs[name] = self._describe([self._leaves[key] for key in keys], looks_up)
        return self._structs[name]

    def _describe(self, leaves: list[_LeafColumns], looks_up: bool) -> Struct:
        tables = [leaf.features(looks_up) for leaf in leaves]
        joined = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        first = 0
        for leaf, table in zip(leaves, tables, strict=True):
            own = slice(first, first + len(table["source"]))
            if isinstance(leaf.normaliser, Normalised) and not leaf.in_torch:
                self._followed.append((leaf, leaf.normaliser, joined["offset"][own], joined["scale"][own]))
            first = own.stop
        return STRUCTS["Inputs"](columns=self.columns, features=first, **joined)

    def refresh(self) -> None:
        """Takes over the normalisers' present statistics."""
        for leaf, normaliser, offset, scale in self._followed:
            offset[:] = leaf.where_normalised(normaliser.mean.numpy(), 0)[: len(offset)]
            scale[:] = leaf.where_normalised(normaliser.scale.numpy(), 1)[: len(scale)]
        for leaf in self._leaves.values():
            if isinstance(leaf.normaliser, Normalised) and leaf.normaliser.origin is not None and not leaf.in_torch:
                origin = leaf.where_normalised(leaf.normaliser.origin.numpy(), 0)
                leaf.origin = origin if origin.any() else None

    def rows(self, obs: Mapping[str, np.ndarray | Tensor], shape: tuple[int, ...]) -> np.ndarray:
        """Returns [*shape, columns] of float32, given arrays or tensors whose leading axes are `shape`.

        A leaf that only the critic sees may be left out, and is then zeros.
        """
        if not math.prod(shape):
            return np.zeros((*shape, self.columns), np.float32)
        parts = [
            np.zeros((*shape, leaf.count), np.float32)
            if leaf.is_silent or (leaf.spec.leaf.critic_only and key not in obs)
            else leaf.columns(obs[key], shape)
            for key, leaf in self._leaves.items()
        ]
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0], np.float32)
        return np.concatenate(parts, -1, dtype=np.float32)
