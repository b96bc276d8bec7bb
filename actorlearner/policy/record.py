"""Holds what a policy keeps of the training that made it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, Self, TypedDict

from torch import Tensor

from actorlearner.data.moments import Moments, spread_of
from actorlearner.policy.blueprint import BlueprintRecord


class PolicyRecord(TypedDict):
    """Is what a policy writes of itself."""

    blueprint: BlueprintRecord
    weights: dict[str, Tensor]
    duelling: bool
    samples: bool  # whether it plays better by sampling than by its likeliest actions


class SavedPolicy(PolicyRecord):
    """Is a policy's entry in a checkpoint. One that was saved alone, or as an opponent, cannot be resumed."""

    parts: dict[str, Any]  # the states of the algorithm's own modules and optimisers, by name
    rewards: dict[str, Any]
    has_values: NotRequired[bool]  # a trainer's policy always has
    # What follows is needed only to resume.
    algorithm: NotRequired[Mapping[str, Any]]
    feed: NotRequired[Mapping[str, Any]]
    horizon: NotRequired[Mapping[str, Any]]
    prices: NotRequired[Mapping[str, Any]]
    guide: NotRequired[Mapping[str, Any]]
    random: NotRequired[dict[str, Tensor]]


@dataclass(frozen=True)
class Record:
    """Lets a policy give values in the env's units, be scored on its env, and be trained further."""

    options: Mapping[str, Any] = field(default_factory=dict)  # the run's, as plain data
    rewards: Mapping[str, Any] = field(default_factory=lambda: Moments(1).state())  # of the discounted returns
    parts: Mapping[str, Any] = field(default_factory=dict)  # the weights of the algorithm's own modules, by name
    has_values: bool = False
    saw_episodes_end: bool = True  # or else its env may be endless, and is scored under a lower cap

    @classmethod
    def of(cls, options: Mapping[str, Any], saved: Mapping[str, Any]) -> Self:
        """Takes it from a policy's entry in a checkpoint, and leaves out the optimisers."""
        parts = {
            name: part
            for name, part in saved["parts"].items()
            if isinstance(part, Tensor) or all(isinstance(each, Tensor) for each in part.values())
        }
        return cls(options, saved["rewards"], parts, saved.get("has_values", True))

    def describe(self) -> dict[str, object]:
        """Returns what `of` takes from an entry."""
        return {"rewards": dict(self.rewards), "parts": dict(self.parts), "has_values": self.has_values}

    @property
    def reward_unit(self) -> float:
        """Returns how much of the env's reward a learned value of 1 stands for."""
        returns = Moments(1)
        returns.restore(self.rewards)
        normalised = returns.count and self.options.get("normalise_rewards")
        unit = spread_of(returns) if normalised else self.rewards.get("unit", 1.0)
        return unit / self.options.get("reward_scale", 1.0)
