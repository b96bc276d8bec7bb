"""Holds everything that is needed to build a policy, and writes it as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from actorlearner.config import loading
from actorlearner.config.schema import PolicyConfig, plain, section
from actorlearner.spaces import Spaces


@dataclass(frozen=True)
class Blueprint:
    config: PolicyConfig
    spaces: Spaces
    # Describes a frozen encoder that came from an earlier run, so that the run's folder is needed only once.
    origin: Mapping[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        options = plain(vars(self.config))
        return {"options": options, "spaces": self.spaces.describe(), "origin": self.origin}

    @classmethod
    def rebuild(cls, data: Mapping[str, Any], objects: Mapping[str, Any] | None = None) -> Self:
        """Undoes `describe`. `objects` replaces options, for classes that cannot be imported."""
        config = section(PolicyConfig, loading.restore({**data["options"], **(objects or {})}))
        return cls(config, Spaces.rebuild(data["spaces"]), data["origin"])
