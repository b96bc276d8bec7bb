"""Hides the rules of PettingZoo's two APIs and of RLlib's behind one: each step gives a list of events."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Mapping
from copy import deepcopy
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs import old_api
from actorlearner.envs.make import EnvMaker
from actorlearner.errors import EnvFault, UsageError

ByAgent = Mapping[Hashable, object]
Infos = Mapping[Hashable, Mapping[str, object]]
_MOST_IDLE_STEPS = 10_000
ALL = "__all__"
NO_AGENTS = (ALL, "__common__")  # keys that speak of the whole game


class Status(Enum):
    MOVES = "is to move"
    TERMINATED = "terminated"
    TRUNCATED = "truncated"
    PAID = "is paid"  # while it waits, before it has appeared, or after it has ended


class Event(NamedTuple):
    """Says that an agent is to move or has ended, and what it was paid since its last event."""

    agent: Hashable
    status: Status
    reward: float
    info: Mapping[str, object]
    observation: object = None  # good until the next step; None after a termination
    state: object = None  # the whole game's, if `with_state` is set


class Game(ABC):
    """Steps one env. Its episode is over when no event asks for a move."""

    takes_turns = False  # whether an agent may have to wait while others move

    def __init__(self, env: Any) -> None:
        self.env = env
        self.with_state = False
        self._alive: dict[Hashable, None] = {}  # the agents that have been asked to move, and have not ended

    @abstractmethod
    def reset(self, seed: int | None) -> list[Event]: ...

    @abstractmethod
    def step(self, actions: dict[Hashable, object]) -> list[Event]:
        """Takes an action for each agent that was asked to move."""

    @abstractmethod
    def infos(self) -> Infos:
        """Returns the newest info of each agent that has one."""

    @abstractmethod
    def _observations(self) -> ByAgent:
        """Returns what each living agent sees now."""

    @property
    def is_open_ended(self) -> bool:
        return not getattr(self.env, "possible_agents", None)

    def agents(self) -> list[Hashable]:
        """Returns all agents that may play or, if the env does not list them, those that play now."""
        return list(self.env.agents if self.is_open_ended else self.env.possible_agents)

    def state_space(self) -> gym.Space:
        """Describes what a central critic sees. The env must have been reset."""
        if self._state != self._joined_observations:
            state, declared = self._state(), getattr(self.env, "state_space", None)
            is_nested = isinstance(state, Mapping | tuple)
            if isinstance(declared, gym.Space) and (is_nested or declared.shape == np.shape(state)):
                return declared
            if is_nested:
                raise UsageError("--central-critic: the env's state() is nested, so the env needs a `state_space`.")
            return gym.spaces.Box(-np.inf, np.inf, np.shape(state), np.float32)
        if self.is_open_ended or not all(self.env.observation_space(each).is_np_flattenable for each in self.agents()):
            raise UsageError(
                "--central-critic needs the env's state(), or else `possible_agents` with observations of a fixed size."
            )
        return gym.spaces.Box(-np.inf, np.inf, (sum(len(blank) for _, blank in self._layout.values()),), np.float32)

    @cached_property
    def _state(self) -> Callable[[], Any]:
        # Many envs, some of PettingZoo's own among them, keep a variable under this name.
        if callable(getattr(getattr(self.env, "unwrapped", self.env), "state", None)):
            try:
                self.env.state()
                return self.env.state
            except NotImplementedError:
                pass
            except AttributeError as error:  # PettingZoo's own method looks up the env's name for its error
                if error.name != "metadata":
                    raise
        return self._joined_observations

    @cached_property
    def _layout(self) -> dict[Hashable, tuple[gym.Space, np.ndarray]]:
        spaces = {agent: self.env.observation_space(agent) for agent in self.agents()}
        return {agent: (space, np.zeros(gym.spaces.flatdim(space))) for agent, space in spaces.items()}

    def _joined_observations(self) -> np.ndarray:
        seen = self._observations()
        parts: list[Any] = [
            gym.spaces.flatten(space, seen[agent]) if agent in seen else blank
            for agent, (space, blank) in self._layout.items()
        ]
        return np.concatenate(parts, dtype=np.float32)


class ParallelGame(Game):
    """Adapts a `ParallelEnv`, in which all living agents move at once."""

    def reset(self, seed: int | None) -> list[Event]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise EnvFault("reset must return (observations, infos), each a dict by agent.")
        self._alive = {}
        return self._events(result[0], {}, {}, {}, result[1] or {})

    def step(self, actions: dict[Hashable, object]) -> list[Event]:
        result = self.env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5 and all(hasattr(part, "get") for part in result)):
            raise EnvFault("step must return five dicts: observations, rewards, terminations, truncations and infos.")
        return self._events(*result)

    def infos(self) -> Infos:
        return self._infos

    def _observations(self) -> ByAgent:
        return self._seen

    def _events(
        self, observations: ByAgent, rewards: ByAgent, terminated: ByAgent, truncated: ByAgent, infos: Infos
    ) -> list[Event]:
        """Lists the agents that have ended first, so that others can have their slots."""
        self._seen = observations
        self._infos = infos
        statuses = self._statuses(terminated, truncated)
        state = self._state() if self.with_state and (self._alive or Status.TRUNCATED in statuses.values()) else None
        events = []
        for agent, status in statuses.items():
            if status is not Status.TERMINATED and agent not in observations:
                raise EnvFault(f"{agent} {status.value}, but has no observation.")
            reward = _reward(rewards.get(agent, 0.0), agent)
            events.append(Event(agent, status, reward, infos.get(agent) or {}, observations.get(agent), state))
        return _payments(rewards, rewards.keys() - statuses.keys()) + events

    def _statuses(self, terminated: ByAgent, truncated: ByAgent) -> dict[Hashable, Status]:
        """Notes who is alive, and returns the status of each agent that has ended or is to move."""
        before = self._alive
        self._alive = dict.fromkeys(
            agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))
        )
        return {
            agent: Status.TRUNCATED if truncated.get(agent) and not terminated.get(agent) else Status.TERMINATED
            for agent in before
            if agent not in self._alive
        } | dict.fromkeys(self._alive, Status.MOVES)


class DictGame(ParallelGame):
    """Adapts RLlib's form, in which those agents move that are given an observation, and "__all__" ends the game."""

    def reset(self, seed: int | None) -> list[Event]:
        self._latest: dict[Hashable, object] = {}  # what each living agent saw last
        self._ended: set[Hashable] = set()
        events = super().reset(seed)
        self.takes_turns = len(events) == 1
        return events

    def step(self, actions: dict[Hashable, object]) -> list[Event]:
        """Steps on with no actions while agents live and none of them is asked."""
        events = super().step(actions)
        for _ in range(_MOST_IDLE_STEPS):
            if not self._alive or any(event.status is Status.MOVES for event in events):
                return events
            events = deepcopy(events) + super().step({})
        raise EnvFault(f"no agent had an observation in {_MOST_IDLE_STEPS:,} steps, and {ALL!r} did not end the game.")

    def _events(
        self, observations: ByAgent, rewards: ByAgent, terminated: ByAgent, truncated: ByAgent, infos: Infos
    ) -> list[Event]:
        self._asked = [agent for agent in observations if agent not in self._ended and agent not in NO_AGENTS]
        self._latest |= {agent: observations[agent] for agent in self._asked}
        events = super()._events(self._latest, rewards, terminated, truncated, infos)
        self._latest = {agent: self._latest[agent] for agent in self._alive}
        self.env.agents = list(self._alive)
        return events

    def _statuses(self, terminated: ByAgent, truncated: ByAgent) -> dict[Hashable, Status]:
        statuses = {}
        for agent in self._alive | dict.fromkeys(self._asked):
            # An agent's own truncation stands, though the game as a whole is said to terminate with it.
            if terminated.get(agent) or (terminated.get(ALL) and not truncated.get(agent)):
                statuses[agent] = Status.TERMINATED
            elif truncated.get(agent) or truncated.get(ALL):
                statuses[agent] = Status.TRUNCATED
        self._ended |= statuses.keys()
        self._alive = {agent: None for agent in (*self._alive, *self._asked) if agent not in statuses}
        return statuses | {agent: Status.MOVES for agent in self._asked if agent in self._alive}


class TurnGame(Game):
    """Adapts an `AECEnv`, in which one agent moves at a time, in any order."""

    takes_turns = True

    def reset(self, seed: int | None) -> list[Event]:
        self.env.reset(seed=seed)
        self._alive = {}
        self._gone: set[Hashable] = set()  # the agents that have ended, and left no reward behind in `rewards`
        return self._events()

    def step(self, actions: dict[Hashable, object]) -> list[Event]:
        self.env.step(*actions.values())
        payments = _payments(self.env.rewards, self._gone.difference(self.env.agents)) if self._gone else []
        return payments + self._events()

    def infos(self) -> Infos:
        return self.env.infos

    def _observations(self) -> ByAgent:
        return {agent: self.env.observe(agent) for agent in self.env.agents}

    def _events(self) -> list[Event]:
        """Gives each agent that has ended its empty last step, until one is to move."""
        env, events = self.env, list[Event]()
        while env.agents:
            agent = env.agent_selection
            _, paid, terminated, truncated, info = env.last(False)
            reward, info = _reward(paid, agent), info or {}
            if not (terminated or truncated):
                self._alive[agent] = None
                state = self._state() if self.with_state else None
                return [*events, Event(agent, Status.MOVES, reward, info, env.observe(agent), state)]
            if any(event.agent == agent for event in events):
                raise EnvFault(f"{agent} has ended, and stays in `agents`. For such an agent, call _was_dead_step.")
            if terminated:
                events.append(Event(agent, Status.TERMINATED, reward, dict(info)))
            else:
                seen = deepcopy((env.observe(agent), self._state() if self.with_state else None))
                events.append(Event(agent, Status.TRUNCATED, reward, dict(info), *seen))
            self._alive.pop(agent, None)
            env.step(None)
            if env.agents and not env.rewards.get(agent):
                self._gone.add(agent)
        for agent in self._alive:
            raise EnvFault(
                f"{agent} left `agents` without the last turn in which it is told its reward. Set its termination, "
                "and let _was_dead_step remove it."
            )
        return events


def open_game(maker: EnvMaker, tuple_agents: bool) -> Game:
    env = TupleAsParallel(maker.one()) if tuple_agents else maker.game()
    if hasattr(type(env), "agent_iter"):
        return TurnGame(env)
    return ParallelGame(env) if callable(getattr(env, "action_space", None)) else DictGame(AgentDicts(env))


def _payments(rewards: ByAgent, agents: Container[Hashable]) -> list[Event]:
    """Returns an event for each of these agents, which have no other, that is paid."""
    paid = [agent for agent in rewards if agent in agents and agent not in NO_AGENTS and rewards[agent]]
    return [Event(agent, Status.PAID, _reward(rewards[agent], agent), {}) for agent in paid]


def _reward(value: object, agent: Hashable) -> float:
    try:
        reward = float(value if isinstance(value, int | float | np.number) else as_array(value).item())
    except (ValueError, TypeError):
        reward = math.nan
    if not math.isfinite(reward):
        raise EnvFault(f"the reward of {agent} must be one finite number, not {value!r}.")
    return reward


class AgentDicts:
    """Gives an env of RLlib's form the attributes by which PettingZoo's envs describe their agents.

    It finds the agents and their spaces wherever some version of RLlib keeps them. All else is the env's own.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self.agents: list[Hashable] = []  # the living, which the adapter keeps: in RLlib the env need not
        self.possible_agents = _listed(env)

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def observation_space(self, agent: Hashable) -> gym.Space:
        return self._space("observation", agent)

    def action_space(self, agent: Hashable) -> gym.Space:
        return self._space("action", agent)

    def _space(self, kind: str, agent: Hashable) -> gym.Space:
        by_agent, common = getattr(self._env, f"{kind}_spaces", None), getattr(self._env, f"{kind}_space", None)
        for holder in (by_agent, common):
            if isinstance(holder, Mapping) and agent in holder.keys():  # noqa: SIM118  (`in` asks a space for a value)
                return holder[agent]
        if isinstance(common, gym.Space):
            return common
        if callable(find := getattr(self._env, f"get_{kind}_space", None)):
            return find(agent)
        raise UsageError(f"the env has no {kind} space for this agent. Put one in its dict `{kind}_spaces`.")


def _listed(env: Any) -> list[Hashable]:
    """Returns all agents that may play, or none if the env does not say."""
    if agents := getattr(env, "possible_agents", None):
        return list(agents)
    if isinstance(by_agent := getattr(env, "action_spaces", None), Mapping) and by_agent:
        return list(by_agent)
    return sorted(getattr(env, "_agent_ids", None) or (), key=str)


class TupleAsParallel:
    """Presents a Gymnasium env whose spaces are Tuples of agents as a PettingZoo `ParallelEnv`.

    It names the agents agent_0, agent_1 and so on. A reward or a flag that is one value holds for them all.
    """

    def __init__(self, env: gym.Env) -> None:
        observations, actions = env.observation_space, env.action_space
        if not (
            isinstance(observations, gym.spaces.Tuple)
            and isinstance(actions, gym.spaces.Tuple)
            and len(observations) == len(actions)
        ):
            env.close()
            raise UsageError(
                "--tuple-agents needs Tuple spaces with an entry for each agent, "
                f"but the env has the observations {observations} and the actions {actions}."
            )
        self._env = env
        self.possible_agents = [f"agent_{number}" for number in range(len(actions))]
        self.agents: list[str] = []
        self.observation_space = dict(zip(self.possible_agents, observations, strict=True)).__getitem__
        self.action_space = dict(zip(self.possible_agents, actions, strict=True)).__getitem__
        self._actions: dict[str, object] = {}

    def __getattr__(self, name: str) -> object:
        return self._env.get_wrapper_attr(name)

    def reset(self, seed: int | None = None) -> tuple[dict[str, object], dict[str, object]]:
        observations, info = old_api.reset_result(self._env.reset(seed=seed), self._env.observation_space)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations, "observations"), self._infos(info)

    def step(self, actions: dict[str, object]) -> tuple[dict[str, object], ...]:
        self._actions |= actions  # the env wants one from an agent that has ended too
        result = self._env.step(tuple(self._actions[agent] for agent in self.possible_agents))
        observations, *outcomes, info = old_api.step_result(result)
        rewards, terminated, truncated = (
            self._by_agent([each] * len(self.possible_agents) if np.ndim(each) == 0 else each, name)
            for name, each in zip(("rewards", "terminations", "truncations"), outcomes, strict=True)
        )
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return self._by_agent(observations, "observations"), rewards, terminated, truncated, self._infos(info)

    def _by_agent(self, values: Any, name: str) -> dict[str, Any]:
        if len(values) != len(self.possible_agents):
            raise EnvFault(f"it gave {len(values)} {name} for {len(self.possible_agents)} agents.")
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: dict[str, Any]) -> dict[str, Any]:
        if MASK not in info:
            return dict.fromkeys(self.possible_agents, info)
        return {agent: {**info, MASK: mask} for agent, mask in self._by_agent(info[MASK], "action masks").items()}
