"""Defines what each kind of observation says about itself."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from torch import nn

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces.observations import Leaf
from actorlearner.policy.normalisers import Input, Normalised


@dataclass(frozen=True)
class InputSpec:
    """Says how a policy reads one leaf. A subclass is a kind of observation.

    The fields after `leaf` are the decisions, which are saved with the policy and so must be plain data. Rules belong
    in `claims` and `decide`, which a saved policy never meets again.
    """

    priority: ClassVar[int] = 0  # of the kinds that claim a leaf, the highest gets it
    can_be_chosen: ClassVar[bool] = True  # by --observation-kinds
    can_be_picked: ClassVar[bool] = False  # whether an action may be the index of one of its rows
    is_flat: ClassVar[bool] = False  # whether it shares one MLP with the other flat leaves, and takes transforms

    leaf: Leaf
    normalise: bool  # whether its numbers are standardised by running statistics
    flags: bool = False  # whether its values are 0 or 1, which are never standardised

    @classmethod
    def claims(cls, leaf: Leaf) -> bool:
        """Says whether a leaf is of this kind unless the user says otherwise. One that no kind claims is a table."""
        return False

    @classmethod
    def decide(cls, leaf: Leaf, normalise: bool) -> Self:
        """Makes the decisions for a new policy, or raises a UsageError if the leaf cannot be of this kind."""
        return cls(leaf, normalise, leaf.holds_flags)

    def attached(self, frames: int) -> Self:
        """Returns it with what rollouts and replay must know of the decisions written into its leaf."""
        return self

    def as_given(self) -> Self:
        """Returns it with values that reach the network as they are."""
        return replace(self, normalise=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the floats that the normaliser makes of one observation."""
        return self.leaf.shape or (1,)

    @property
    def is_standardised(self) -> bool:
        return self.normalise and not self.flags

    def normaliser(self) -> Input:
        """Builds the module that turns stored values, [N, *leaf.shape], into floats, [N, *shape]."""
        return Normalised(self.leaf) if self.is_standardised else Input(self.leaf)

    def encoder(self, choice: str, config: PolicyConfig) -> nn.Module | None:
        """Builds the module that turns those floats into [N, its `features`]. None flattens them into an MLP.

        `choice` is "auto", or the built-in encoder that the user has named.
        """
        return None

    def explain(self) -> str:
        """Says what the leaf is taken for, and what is done to its values."""
        is_usual = type(self).normaliser is InputSpec.normaliser
        return f"{self.name}, {self.treatment}" if is_usual else self.name

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def treatment(self) -> str:
        return "standardised" if self.is_standardised else "as given"

    def describe(self) -> dict[str, object]:
        """Returns the kind and the decisions as plain data."""
        decisions = {name: value for name, value in vars(self).items() if name != "leaf"}
        plain = {name: x.tolist() if isinstance(x, np.ndarray | np.generic) else x for name, x in decisions.items()}
        return {"kind": self.name} | plain
