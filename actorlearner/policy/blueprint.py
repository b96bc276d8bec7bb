"""Holds everything that is needed to build a policy, and writes it as plain data."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

from actorlearner.config import loading
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import PolicyConfig, section
from actorlearner.data.spaces import Spaces, SpacesRecord
from actorlearner.data.spaces.actions import Actions, Scales
from actorlearner.data.spaces.observations import Leaf, lies_under
from actorlearner.errors import UsageError, suggestion
from actorlearner.policy import inputs, picks
from actorlearner.policy.heads import HEADS, Head
from actorlearner.policy.inputs.base import InputSpec


class Origin(TypedDict):
    """Describes the image encoder of an earlier run."""

    options: dict[str, object]  # of that run's policy
    encoder: str
    shape: list[int]  # of its images
    alone: bool  # whether a user's encoder took the image as one tensor, and not in a dict
    input: dict[str, Any]  # that run's decisions about the image, which replace this run's


class Decisions(TypedDict):
    """Holds what was decided about the env's spaces when a policy was first built."""

    inputs: dict[str, dict[str, object]]  # by key, as `InputSpec.describe` gives them
    actions: Scales
    picks: list[picks.Pick]


class BlueprintRecord(TypedDict):
    options: dict[str, object]
    spaces: SpacesRecord
    origin: Origin | None
    decisions: Decisions


@dataclass(frozen=True, init=False)
class Blueprint:
    config: PolicyConfig
    spaces: Spaces  # as the env has them
    # Describes a frozen encoder that came from an earlier run, so that the run's folder is needed only once.
    origin: Origin | None
    decisions: Decisions

    def __init__(
        self, config: PolicyConfig, spaces: Spaces, origin: Origin | None = None, decisions: Decisions | None = None
    ) -> None:
        """Makes the decisions of a new policy, unless they are given."""
        vars(self).update(config=config, spaces=spaces, origin=origin, decisions=decisions or decide(config, spaces))

    def input_specs(self) -> list[InputSpec]:
        """Returns how each leaf is read, before any transform."""
        leaves = _with_critic_only(self.spaces.leaves, self.config.critic_only)
        return [inputs.rebuild(self.decisions["inputs"][leaf.key], leaf, self.spaces.frames) for leaf in leaves]

    def policy_spaces(self) -> Spaces:
        """Returns the spaces with the decisions written into their leaves and actions."""
        spaces = copy(self.spaces)
        spaces.leaves = [spec.leaf for spec in self.input_specs()]
        spaces.actions = Actions(spaces.action_space, self.decisions["actions"])
        return spaces

    def describe(self) -> BlueprintRecord:
        options = plain(vars(self.config))
        return BlueprintRecord(
            options=options, spaces=self.spaces.describe(), origin=self.origin, decisions=self.decisions
        )

    @classmethod
    def rebuild(cls, data: BlueprintRecord, objects: Mapping[str, object] | None = None) -> Self:
        """Undoes `describe`. `objects` replaces options, for classes that cannot be imported."""
        config = section(PolicyConfig, loading.restore({**data["options"], **(objects or {})}))
        return cls(config, Spaces.rebuild(data["spaces"]), data["origin"], data["decisions"])

    def carried_over(self, config: PolicyConfig, spaces: Spaces) -> Self:
        """Returns the blueprint of a warm start. A decision stays, unless the new env or options speak for another."""
        before = decide(self.config, self.spaces)
        decisions = decide(config, spaces)
        for key, decision in decisions["inputs"].items():
            if decision == before["inputs"].get(key):
                decisions["inputs"][key] = self.decisions["inputs"][key]
        has_same_actions = spaces.describe()["action"] == self.spaces.describe()["action"]
        if has_same_actions and decisions["actions"] == before["actions"]:
            decisions["actions"] = self.decisions["actions"]
        if decisions["picks"] == before["picks"]:
            decisions["picks"] = self.decisions["picks"]
        return replace(self, config=config, spaces=spaces, decisions=decisions)


def decide(config: PolicyConfig, spaces: Spaces) -> Decisions:
    """Returns what today's rules make of these spaces and options."""
    specs = inputs.decide(_with_critic_only(spaces.leaves, config.critic_only), config)
    stays_in_bounds = HEADS.get(str(config.distribution), Head).stays_in_bounds
    actions = Actions(spaces.action_space, any_finite_bound=stays_in_bounds)
    described = {spec.leaf.key: spec.describe() for spec in specs}
    return Decisions(inputs=described, actions=actions.scales, picks=picks.decide(specs, actions, config))


def _with_critic_only(leaves: list[Leaf], keys: Sequence[str]) -> list[Leaf]:
    """Marks the leaves that `keys` name, and those nested under them."""
    known = [leaf.key for leaf in leaves]
    for key in keys:
        if not (named := [each for each in known if lies_under(each, key)]):
            hint = suggestion(key, known)
            raise UsageError(f"--critic-only names {key!r}, but the observation has {', '.join(known)}.{hint}")
        leaves = [replace(leaf, critic_only=True) if leaf.key in named else leaf for leaf in leaves]
    if all(leaf.critic_only for leaf in leaves):
        raise UsageError("--critic-only names all of the observation, and leaves nothing to act on.")
    return leaves
