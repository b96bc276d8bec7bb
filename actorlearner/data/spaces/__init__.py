"""Maps Gymnasium's nested spaces to the flat arrays that rollouts and networks use."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, NotRequired, Self, TypedDict

import gymnasium as gym
import numpy as np

from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import describe, rebuild, walk
from actorlearner.data.spaces.observations import MASK, Leaf, key_of, leaves_of, lies_under
from actorlearner.data.spaces.storage import Room
from actorlearner.errors import EnvFault, UsageError

MaskSource = Literal["observation", "info", "method"] | None
MASK_PLACES = {"observation": f'observation["{MASK}"]', "info": f'info["{MASK}"]', "method": "env.action_masks()"}
STATE = "global_state"  # the key of what a central critic sees
AGENT = "@agent"  # the key of the input that tells a shared policy which agent it plays


_EDGES_PER_NODE = 8


class SpacesRecord(TypedDict):
    """Holds `Spaces` as plain data. Only those of a game have the last four entries."""

    observation: dict[str, object]
    action: dict[str, object]
    mask: MaskSource
    frames: int
    max_entities: int
    max_edges: int | None
    ignore_keys: list[str]
    agents: NotRequired[list[str]]
    seats: NotRequired[int]
    state: NotRequired[dict[str, object] | None]
    agent_ids: NotRequired[list[str]]


@dataclass(frozen=True)
class Role:
    """Says what a policy plays in a game."""

    agents: tuple[str, ...]  # those that the env listed
    seats: int  # the most that are alive at once in one env
    state: gym.Space | None = None  # for a central critic
    agent_ids: tuple[str, ...] = ()  # the agents that the policy tells apart, which stay as they were when it was made

    def id_of(self, agent: object) -> np.ndarray:
        """Returns an agent's one-hot input or, for an agent that has none, the mean of them all."""
        own = np.array([name == str(agent) for name in self.agent_ids], np.float32)
        return own if own.any() else own + 1 / len(own)

    def __str__(self) -> str:
        return listed(self.agents) + ", and is told which of them moves" * bool(self.agent_ids)


class Spaces:
    """Holds what an env's back end gives and takes.

    `frames` says how many frames the back end itself stacks, and the last three arguments what is stored.
    In a game these are the spaces of one policy's agents, and have a `role`.
    """

    duration_key: str | None = None  # where an env that has been probed says that its info has each step's duration

    def __init__(
        self,
        observation: gym.Space,
        action: gym.Space,
        mask: MaskSource = None,
        frames: int = 1,
        role: Role | None = None,
        max_entities: int = 1,
        max_edges: int | None = None,
        ignore_keys: Sequence[str] = (),
    ) -> None:
        self.observation_space = observation
        self.action_space = action
        self.frames = frames
        self.max_entities = max_entities
        self.room: dict[str, Any] = {
            "max_entities": max_entities,
            "max_edges": max_edges,
            "ignore_keys": [*ignore_keys],
        }
        self.role = role
        self.seats = role.seats if role else 1
        self.actions = Actions(action)
        in_observation = isinstance(observation, gym.spaces.Dict) and MASK in observation.spaces
        self.mask: MaskSource = "observation" if in_observation else mask
        room = Room(max_entities, max_edges or _EDGES_PER_NODE * max_entities)
        leaves, self.left_out = leaves_of(observation, room, ignored=ignore_keys)
        self.state_leaves = (
            _state_leaves(role.state, leaves, room, ignore_keys) if role and role.state is not None else []
        )
        self.leaves = leaves + self.state_leaves
        if self.mask and not self.actions.sizes:
            raise UsageError(f"the env gives an action mask, but its action space {action} has no discrete part.")

    def with_mask(self, mask: MaskSource) -> "Spaces":
        return Spaces(self.observation_space, self.action_space, mask, self.frames, self.role, **self.room)

    def telling_apart(self, agents: Sequence[str]) -> Self:
        """Returns the spaces of a policy that has an input for each of these agents, if they are a game's."""
        changed = copy(self)
        changed.role = self.role and replace(self.role, agent_ids=tuple(agents))
        return changed

    @property
    def actor_leaves(self) -> list[Leaf]:
        """Returns the leaves that actions are chosen from."""
        return [leaf for leaf in self.leaves if not leaf.critic_only]

    @property
    def mask_leaves(self) -> list[Leaf]:
        return [Leaf(MASK, (sum(self.actions.sizes),), np.dtype(bool))] if self.mask else []

    @property
    def agent_ids(self) -> tuple[str, ...]:
        return self.role.agent_ids if self.role else ()

    @property
    def agent_leaves(self) -> list[Leaf]:
        """Returns the input that says which agent moves, if there is one. Like a mask, it is never transformed."""
        count = len(self.agent_ids)
        return [Leaf(AGENT, (count,), np.dtype(np.float32), (AGENT,), low=0, high=1)] if count else []

    def has_key(self, key: str) -> bool:
        """Says whether the observation, or a game's state, has this key or any under it, whether it is read or not."""
        state = [] if not self.role or self.role.state is None else walk(self.role.state, (STATE,))
        return any(lies_under(key_of(path), key) for path, _ in (*walk(self.observation_space), *state))

    def describe(self) -> SpacesRecord:
        """Returns plain data for checkpoints and the wire. Equal spaces have equal descriptions."""
        described = SpacesRecord(
            observation=describe(self.observation_space),
            action=describe(self.action_space, declared=True),
            mask=self.mask,
            frames=self.frames,
            max_entities=self.max_entities,
            max_edges=self.room["max_edges"],
            ignore_keys=self.room["ignore_keys"],
        )
        if role := self.role:
            state = None if role.state is None else describe(role.state)
            described.update({"agents": list(role.agents), "seats": role.seats, "state": state})
        if self.agent_ids:
            described["agent_ids"] = list(self.agent_ids)
        return described

    @classmethod
    def rebuild(cls, data: Mapping[str, Any]) -> Self:
        room = {name: data[name] for name in ("max_entities", "max_edges", "ignore_keys")}
        state = data.get("state") and rebuild(data["state"])
        agent_ids = tuple(data.get("agent_ids", ()))
        role = Role(tuple(data["agents"]), data["seats"], state, agent_ids) if "agents" in data else None
        return cls(rebuild(data["observation"]), rebuild(data["action"]), data["mask"], data["frames"], role, **room)

    def matches(self, description: Mapping[str, object]) -> bool:
        """Returns whether a description is of the same env. Its storage, and who is told apart, may differ."""
        free = self.storage() | {"agent_ids": None}
        return {**description, **free} == {**self.describe(), **free}

    def storage(self) -> dict[str, object]:
        """Returns the part of a description that says only how much room observations and agents are given."""
        room = {"agents": list(self.role.agents), "seats": self.seats} if self.role else {}
        return {"frames": self.frames, **self.room, **room}

    def plays_like(self, other: "Spaces") -> bool:
        """Returns whether one policy could play an agent with either spaces."""
        ours, theirs = self.describe(), other.describe()
        return ours["observation"] == theirs["observation"] and ours["action"] == theirs["action"]

    def differs_from(self, other: "Spaces") -> str | None:
        return None if self.matches(other.describe()) else f"{self}, not {other}"

    def __str__(self) -> str:
        mask = f" with a mask from its {self.mask}" if self.mask else ""
        mask += f" and the state {_short(self.role.state)}" if self.role and self.role.state is not None else ""
        return f"observations {_short(self.observation_space)} and actions {_short(self.action_space)}{mask}"


def _state_leaves(state: gym.Space, own: list[Leaf], room: Room, ignored: Sequence[str]) -> list[Leaf]:
    if any(leaf.path[:1] == (STATE,) for leaf in own):
        raise UsageError(f"the observation has a {STATE} already. Use --critic-only {STATE}, not --central-critic.")
    leaves, _ = leaves_of(gym.spaces.Dict({STATE: state}), room, ignored=ignored)
    return [replace(leaf, critic_only=True) for leaf in leaves]


def is_game(by_policy: Mapping[str, Spaces]) -> bool:
    return any(spaces.role for spaces in by_policy.values())


def describe_all(by_policy: Mapping[str, Spaces]) -> dict[str, SpacesRecord]:
    return {name: spaces.describe() for name, spaces in by_policy.items()}


def difference(found: Mapping[str, Spaces], expected: Mapping[str, Spaces]) -> str | None:
    """Says how the spaces of a run's policies differ from those that are expected, if they do."""
    if found.keys() != expected.keys():
        return f"agents for the policies {', '.join(found)}, not {', '.join(expected)}"
    return next(filter(None, (found[name].differs_from(expected[name]) for name in found)), None)


def listed(agents: Sequence[str]) -> str:
    return ", ".join(agents[:6]) + f" and {len(agents) - 6} more" * (len(agents) > 6)


def _short(space: gym.Space) -> str:
    text = " ".join(str(space).split())
    return text if len(text) <= 300 else f"{text[:200]} ... {text[-95:]}"


@dataclass(frozen=True, kw_only=True)
class MaskLeaf(Leaf):
    """Stores an observation's mask flat, whatever its form. Of a stack of `frames`, the newest applies."""

    actions: Actions

    def check(self, value: object, batch: tuple[int, ...] = ()) -> np.ndarray:
        return self.actions.flat_mask(self._newest(value, batch) if self.frames > 1 else value, batch)

    def _newest(self, value: object, batch: tuple[int, ...]) -> object:
        if isinstance(value, Mapping):
            return {key: self._newest(part, batch) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(self._newest(part, batch) for part in value)
        if (stack := as_array(value)).shape[: len(batch) + 1] != (*batch, self.frames):
            raise EnvFault(f"{self.name} has shape {stack.shape}, but its space has a stack of {self.frames} masks.")
        return stack.take(-1, len(batch))


def mask_leaf(spaces: Spaces) -> MaskLeaf:
    """Returns the leaf of the observation's mask, which a wrapper that stacks frames has stacked with the rest."""
    shapes = [part.shape or () for path, part in walk(spaces.observation_space) if path[:1] == (MASK,)]
    logits = spaces.actions.logits
    stacked = all(len(shape) > 1 and shape[0] == spaces.frames for shape in shapes)
    frames = spaces.frames if stacked and sum(map(math.prod, shapes)) != logits else 1
    return MaskLeaf(MASK, (logits,), np.dtype(bool), (MASK,), frames=frames, actions=spaces.actions)
