"""Maps Gymnasium's nested spaces to the flat arrays that rollouts and networks use."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np

from actorlearner.errors import UsageError
from actorlearner.spaces.actions import Actions
from actorlearner.spaces.description import RULES, describe, rebuild
from actorlearner.spaces.kinds import understand
from actorlearner.spaces.observations import MASK, Leaf, leaves_of

MaskSource = Literal["observation", "info", "method"] | None


class Spaces:
    """Holds what an env's back end gives and takes.

    `frames` says how many frames the back end itself stacks, and `max_entities` how far a Sequence is padded.
    """

    def __init__(
        self, observation: gym.Space, action: gym.Space, mask: MaskSource = None, frames: int = 1, max_entities: int = 1
    ) -> None:
        self.observation_space = observation
        self.action_space = action
        self.frames = frames
        self.max_entities = max_entities
        self.actions = Actions(action)
        in_observation = isinstance(observation, gym.spaces.Dict) and MASK in observation.spaces
        self.mask: MaskSource = "observation" if in_observation else mask
        leaves, self.left_out = leaves_of(observation, max_entities)
        self.leaves = understand(leaves, frames, RULES, {})
        if self.mask and not self.actions.sizes:
            raise UsageError(f"the env gives an action mask, but its action space {action} has no discrete part.")

    def with_mask(self, mask: MaskSource) -> "Spaces":
        return Spaces(self.observation_space, self.action_space, mask, self.frames, self.max_entities)

    def understood(self, rules: int, kinds: Mapping[str, Any]) -> Self:
        """Returns the spaces as they are understood by other `rules`, or with the user's choice of `kinds`."""
        seen = copy(self)
        seen.leaves = understand(self.leaves, self.frames, rules, kinds)
        seen.actions = Actions(self.action_space, rules)
        return seen

    @property
    def actor_leaves(self) -> list[Leaf]:
        """Returns the leaves that actions are chosen from."""
        return [leaf for leaf in self.leaves if not leaf.critic_only]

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
            "max_entities": self.max_entities,
        }

    @classmethod
    def rebuild(cls, data: Mapping[str, Any]) -> Self:
        storage = data["frames"], data.get("max_entities", 1)
        return cls(rebuild(data["observation"]), rebuild(data["action"]), data["mask"], *storage)

    def matches(self, description: Mapping[str, Any]) -> bool:
        """Returns whether a description is of the same env. How its observations are stored may differ."""
        return {**description, "frames": self.frames, "max_entities": self.max_entities} == self.describe()

    def differs_from(self, other: "Spaces") -> str | None:
        return None if self.matches(other.describe()) else f"{self}, not {other}"

    def __str__(self) -> str:
        mask = f" with a mask from its {self.mask}" if self.mask else ""
        return f"observations {_short(self.observation_space)} and actions {_short(self.action_space)}{mask}"


def describe_all(by_policy: Mapping[str, Spaces]) -> dict[str, Any]:
    return {name: spaces.describe() for name, spaces in by_policy.items()}


def difference(found: Mapping[str, Spaces], expected: Mapping[str, Spaces]) -> str | None:
    """Says how the spaces of a run's policies differ from those that are expected, if they do."""
    if found.keys() != expected.keys():
        return f"agents for the policies {', '.join(found)}, not {', '.join(expected)}"
    return next(filter(None, (found[name].differs_from(expected[name]) for name in found)), None)


def _short(space: gym.Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 300 else f"{text[:200]} ... {text[-95:]}"
