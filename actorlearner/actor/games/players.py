"""Players choose agents' moves: by a policy, for many agents at once, at random, or by a function of the user's."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush

import numpy as np
from numpy.typing import DTypeLike

from actorlearner.actor.acting import Acting, Policies
from actorlearner.actor.games.lineup import Lineup
from actorlearner.data.rollout import POLICY, Array
from actorlearner.data.spaces import AGENT, STATE, Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.step_arrays import Columns, split_rows
from actorlearner.envs.batch import stored_leaves
from actorlearner.envs.games import Event, Game
from actorlearner.envs.scripts import Script
from actorlearner.errors import EnvFault
from actorlearner.policy.runner import Arrays, Choice, Runner


@dataclass(slots=True, eq=False)
class Agent:
    """Follows one agent from its first event to its last."""

    name: Hashable
    env: int
    player: "Player"
    slot: int = -1
    action: object = None
    moves: int = 0
    total: float = 0.0

    def fault(self, problem: object) -> EnvFault:
        return EnvFault(f"env {self.env}, {self.name}: {problem}")


class Player:
    """Receives the events of its agents, and sets their actions in `move`."""

    def ask(self, agent: Agent, event: Event) -> None:
        """Notes that an agent is to move."""

    def release(self, agent: Agent, event: Event) -> None:
        """Notes that an agent has ended."""

    def pay(self, agent: Agent, reward: float) -> None:
        """Notes a reward for an agent that has ended, whose `total` has it already."""

    def settle(self, agent: Agent) -> None:
        """Notes that an agent which has ended can be paid no more."""

    def prepare(self) -> None:
        """Is called once all games have told their events."""

    def move(self) -> None:
        """Chooses for the agents that were asked."""


class ScriptPlayer(Player):
    """Calls a function with each observation, and with those of `agent`, `info` and `action_mask` that it names."""

    def __init__(self, reference: object) -> None:
        self._script = Script(reference, "opponents")

    def ask(self, agent: Agent, event: Event) -> None:
        agent.action = self._script(event.observation, event.info, agent=agent.name)


class ObservationRows:
    """Gathers events' observations, masks, states and agents as checked arrays."""

    def __init__(self, spaces: Spaces, size: int) -> None:
        def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
            return np.zeros((size, *shape), dtype)

        leaves, state_keys = stored_leaves(spaces), {leaf.key for leaf in spaces.state_leaves}
        self._spaces = spaces
        self._own = Columns("observation", [leaf for leaf in leaves if leaf.key not in state_keys], allocate)
        self._state = Columns("state", spaces.state_leaves, allocate)
        self._arrays = self._own.arrays | self._state.arrays
        if spaces.mask == "info":
            self._arrays[MASK] = allocate((spaces.actions.logits,), bool)
        self._arrays |= {leaf.key: allocate(leaf.shape, leaf.dtype) for leaf in spaces.agent_leaves}
        self._id_of = lru_cache(1024)(spaces.role.id_of) if spaces.role and spaces.agent_ids else None
        self.agents: list[Agent] = []

    def add(self, agent: Agent, event: Event) -> None:
        row, mask = len(self.agents), event.info.get(MASK)
        try:
            self._own.write_row(row, event.observation)
            if event.state is not None:
                self._state.write_row(row, {STATE: event.state})
            if self._spaces.mask == "info":
                self._arrays[MASK][row] = True if mask is None else self._spaces.actions.flat_mask(mask)
            elif mask is not None and not self._spaces.mask:
                raise EnvFault(f"its info has an {MASK}, but had none after reset. Give it from the start.")
        except EnvFault as error:
            raise agent.fault(error) from None
        if self._id_of:
            self._arrays[AGENT][row] = self._id_of(agent.name)
        self.agents.append(agent)

    def take(self, final: bool = False) -> tuple[list[Agent], Arrays]:
        """Returns the agents and their rows, which are good until the next `add`. A `final` mask may be empty."""
        agents, self.agents = self.agents, []
        rows = {key: array[: len(agents)] for key, array in self._arrays.items()}
        for leaf in self._spaces.leaves:
            values = rows[leaf.key]
            if leaf.sizes and (outside := leaf.outside(values)).any():
                raise agents[outside.argmax()].fault(f"{leaf.name} is {values[outside][0]}, which is not in its space.")
            if values.dtype.kind == "f" and not np.isfinite(values).all() and (faulty := leaf.faulty(values)).any():
                raise agents[faulty.nonzero()[0][0]].fault(f"{leaf.name} holds {values[faulty][0]}.")
        if MASK in rows and (empty := self._spaces.actions.nothing_legal(rows[MASK])).any():
            if not final:
                raise agents[empty.argmax()].fault("the action mask allows nothing. Skip its turn, or allow a no-op.")
            rows[MASK][empty] = True
        return agents, rows


class PolicyPlayer(Player):
    """Plays with one policy. An agent holds a slot, with its recurrent state, from its first move to its end."""

    def __init__(self, spaces: Spaces, runner: Runner, width: int) -> None:
        self.acting = Acting(runner, width)
        self._spaces = spaces
        self._asked = ObservationRows(spaces, width)
        self._free = [(0, slot) for slot in range(width)]  # a heap, in which the lowest number goes first
        self._movers: list[Agent] = []

    def ask(self, agent: Agent, event: Event) -> None:
        if agent.slot < 0:
            if not self._free:
                seats = self._spaces.seats
                raise agent.fault(f"its policy has over {seats} agents alive in each env. Raise --max-agents.")
            agent.slot = heappop(self._free)[1]
        self._asked.add(agent, event)

    def release(self, agent: Agent, event: Event) -> None:
        if agent.slot >= 0:
            heappush(self._free, (self._rank(agent.slot), agent.slot))

    def prepare(self) -> None:
        if self._asked.agents:
            self._movers, raw = self._asked.take()
            self._slots = np.array([agent.slot for agent in self._movers])
            self._obs = self.acting.observe(raw, np.array([not agent.moves for agent in self._movers]), self._slots)

    def move(self) -> None:
        if not self._movers:
            return
        self._choice = self.acting.choose(self._obs, self._slots)
        self._actions = {name: as_array(array) for name, array in self._choice.actions.items()}
        actions = self._spaces.actions
        chosen = split_rows(actions.space, actions.for_env(self._actions), len(self._movers))
        for agent, action in zip(self._movers, chosen, strict=True):
            agent.action = action
        self._movers = []

    def _rank(self, slot: int) -> int:
        """Says how late a free slot should be given out again."""
        return 0


class Team:
    """Has a player for any agent of a game: that of the policy which the lineup names or, without one, its only one."""

    def __init__(self, players: Mapping[str, Player], lineup: Lineup | None = None) -> None:
        self._players = players
        self._lineup = lineup
        self.begin()

    @classmethod
    def of(cls, policies: Policies, width: int, seed: int, policy_map: Sequence[str] = ()) -> "Team":
        """Returns a team whose moves are not written down. Each policy gets `width` slots."""
        players = {}
        for number, (name, spaces) in enumerate(policies.spaces.items()):
            players[name] = PolicyPlayer(spaces, policies.runner(name, np.arange(width), seed + number), width)
        return cls(players, Lineup(policies.spaces, policy_map))

    def player_for(self, agent: Hashable, game: Game) -> Player:
        return self._players[self._lineup.policy_of(agent, game) if self._lineup else POLICY]

    def begin(self) -> None:
        """Takes up new weights, and forgets what was kept of earlier moves."""
        for player in self._players.values():
            if isinstance(player, PolicyPlayer):
                player.acting.begin()


class RandomPolicies:
    def __init__(self, spaces: Mapping[str, Spaces]) -> None:
        self.spaces = dict(spaces)

    def runner(self, policy: str, slots: np.ndarray, seed: int) -> Runner:
        return RandomRunner(self.spaces[policy].actions, seed)


class RandomRunner(Runner):
    """Draws uniformly from the legal actions."""

    def __init__(self, actions: Actions, seed: int) -> None:
        self._actions = actions
        self._rng = np.random.default_rng(seed)

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        return Choice(self._actions.random(len(core), obs.get(MASK), self._rng), np.zeros(len(core)), core)
