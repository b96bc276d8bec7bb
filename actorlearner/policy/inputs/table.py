"""Reads vectors, tables and flags, each of whose entries is a number with a meaning of its own."""

from dataclasses import replace
from typing import Self

from actorlearner.policy.inputs.base import InputSpec


class Table(InputSpec):
    is_flat = True

    def attached(self, frames: int) -> Self:
        """Takes the values of a discrete space for numbers."""
        return replace(self, leaf=replace(self.leaf, sizes=(), starts=()))

    def explain(self) -> str:
        kind = "flags" if self.flags else "table" if len(self.leaf.shape) > 1 else "vector"
        return f"{kind}, {self.treatment}"
