"""Maps Gymnasium's nested spaces to the flat arrays that rollouts and networks use."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np

from actorlearner.errors import UsageError
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.description import describe, rebuild
from actorlearner.spaces.observations import MASK, Leaf, leaves_of

MaskSource = Literal["observation", "info", "method"] | None


class Spaces:
    """Holds what an env's back end gives and takes. `frames` says how many frames the back end itself stacks."""

    def __init__(self, observation: gym.Space, action: gym.Space, mask: MaskSource = None, frames: int = 1) -> None:
        self.observation_space = observation
        self.action_space = action
        self.frames = frames
        self.actions = Actions(action)
        in_observation = isinstance(observation, gym.spaces.Dict) and MASK in observation.spaces
        self.mask: MaskSource = "observation" if in_observation else mask
        self.leaves, self.left_out = leaves_of(observation, frames)
        if self.mask and not self.actions.sizes:
            raise UsageError(f"the env gives an action mask, but its action space {action} has no discrete part.")

    @property
    def mask_leaves(self) -> list[Leaf]:
        return [Leaf(MASK, (sum(self.actions.sizes),), np.dtype(bool))] if self.mask else []

    def describe(self) -> dict[str, Any]:
        """Returns plain data for checkpoints and the wire. Equal spaces have equal descriptions."""
        return {
            "observation": describe(self.observation_space),
            "action": describe(self.action_space, declared=True),
            "mask": self.mask,
            "frames": self.frames,
        }

    @classmethod
    def rebuild(cls, data: Mapping[str, Any]) -> Self:
        return cls(rebuild(data["observation"]), rebuild(data["action"]), data["mask"], data["frames"])

    def matches(self, description: Mapping[str, Any]) -> bool:
        """Returns whether a description is of the same env. Its `frames` only says how observations are stored."""
        return {**description, "frames": self.frames} == self.describe()

    def differs_from(self, other: "Spaces") -> str | None:
        return None if self.matches(other.describe()) else f"{self}, not {other}"

    def __str__(self) -> str:
        mask = f" with a mask from its {self.mask}" if self.mask else ""
        return f"observations {_short(self.observation_space)} and actions {_short(self.action_space)}{mask}"


def _short(space: gym.Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 300 else f"{text[:200]} ... {text[-95:]}"
