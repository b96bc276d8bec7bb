"""Steps a batch of games, and passes each event on to the player of its agent."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from actorlearner.actor.games.lineup import side_of, sides_of
from actorlearner.actor.games.players import Agent, Player, Team
from actorlearner.config.schema import EnvConfig
from actorlearner.envs.adapters.adapter import Closers
from actorlearner.envs.backends import maker_for
from actorlearner.envs.games import Event, Game, Status, open_game
from actorlearner.envs.stalls import close_in_time
from actorlearner.errors import EnvFault, UsageError


@dataclass(eq=False)
class Match:
    """Holds one episode of one env. The `home` team plays every agent or, against an `away` team, one side."""

    home: Team
    away: Team | None = None
    opponent: str | None = None  # the away team's name
    seat: int = 0  # picks the home team's side, in a circle
    env: int = 0
    sides: list[str] = field(default_factory=list)
    agents: dict[Hashable, Agent] = field(default_factory=dict)  # the living
    movers: list[Agent] = field(default_factory=list)
    ended: list[Agent] = field(default_factory=list)
    gone: dict[Hashable, Agent] = field(default_factory=dict)  # those that have ended, and may still be paid
    owed: dict[Hashable, float] = field(default_factory=dict)  # to the others, with their next event
    steps: int = 0
    capped: bool = False
    last_info: Mapping[str, object] = field(default_factory=dict)  # of the home agent that ended last

    @property
    def side(self) -> str:
        return self.sides[self.seat % len(self.sides)]

    def is_home(self, agent: Hashable) -> bool:
        return self.away is None or side_of(agent, self.sides) == self.side

    def outcome(self) -> int:
        """Returns 1, 0 or -1 if the home side's mean return is above, equal to or below that of the best other."""
        totals: dict[str, list[float]] = {}
        for agent in self.ended:
            totals.setdefault(side_of(agent.name, self.sides), []).append(agent.total)
        ours = statistics.fmean(totals.pop(self.side, [0.0]))
        lead = ours - max(map(statistics.fmean, totals.values()), default=0.0)
        return 0 if abs(lead) <= 1e-9 * abs(ours) else 1 if lead > 0 else -1


class Arena:
    """Plays one match after another in each game.

    `next_match` is given an env's number, and None leaves that env idle. `on_end` sees a match before its env is reset.
    """

    def __init__(
        self,
        games: list[Game],
        next_match: Callable[[int], Match | None],
        on_end: Callable[[Match], None],
        on_progress: Callable[[], None] = lambda: None,
        most_steps: int | None = None,
    ) -> None:
        """`most_steps` cuts matches off, and is for players that write nothing down."""
        self.matches: dict[int, Match] = {}
        self.env_seconds = 0.0
        self._games = games
        self._next_match = next_match
        self._on_end = on_end
        self._on_progress = on_progress
        self._most_steps = most_steps
        self._notified: dict[Player, None] = {}  # the players that have had events since their last move

    def start(self, seed: int) -> None:
        """Resets the games, and gives game i the seed `seed + i`."""
        for env in range(len(self._games)):
            self._begin(env, seed + env)
            self._on_progress()
        for player in self._notified:
            player.prepare()

    def step(self) -> None:
        """Makes one step in each game."""
        for player in self._notified:
            player.move()
        self._notified = {}
        start = time.perf_counter()
        for env, match in list(self.matches.items()):
            actions = {agent.name: agent.action for agent in match.movers}
            for agent in match.movers:
                agent.moves += 1
            match.steps += 1
            self._tell(match, _located(self._games[env].step, actions, env))
            if not match.movers:
                self._on_end(match)
                self._begin(env, None)
            self._on_progress()
        self.env_seconds += time.perf_counter() - start
        for player in self._notified:
            player.prepare()

    def _begin(self, env: int, seed: int | None) -> None:
        if (match := self._next_match(env)) is None:
            self.matches.pop(env, None)
            return
        game = self._games[env]
        events = _located(game.reset, seed, env)
        match.env = env
        match.sides = sides_of(game.agents()) if match.away else []
        if match.away and len(match.sides) < 2:
            raise UsageError(f"an opponent needs a side to play, and this game has only {match.sides[0]}.")
        self.matches[env] = match
        self._tell(match, events)
        if not match.movers:
            raise EnvFault(f"env {env}: no agent is to move after its reset.")

    def _tell(self, match: Match, events: list[Event]) -> None:
        if match.steps == self._most_steps and any(event.status is Status.MOVES for event in events):
            match.capped = True
            named = {event.agent for event in events if event.status is not Status.PAID}
            events = [
                each if each.status is Status.PAID else each._replace(status=Status.TERMINATED) for each in events
            ]
            events += [Event(name, Status.TERMINATED, 0.0, {}) for name in match.agents if name not in named]
        match.movers = []
        for event in events:
            if event.status is Status.PAID:
                self._pay(match, event)
                continue
            if event.agent in match.owed:
                event = event._replace(reward=event.reward + match.owed.pop(event.agent))
            agent = match.agents.get(event.agent) or self._enter(match, event.agent)
            agent.total += event.reward
            self._notified[agent.player] = None
            if event.status is Status.MOVES:
                agent.player.ask(agent, event)
                match.movers.append(agent)
            else:
                agent.player.release(agent, event)
                match.ended.append(agent)
                match.gone[agent.name] = match.agents.pop(agent.name)
                if event.info and match.is_home(agent.name):
                    match.last_info = event.info
        for agent in () if match.movers else match.gone.values():
            self._settle(agent)

    def _pay(self, match: Match, event: Event) -> None:
        if agent := match.gone.get(event.agent):
            agent.total += event.reward
            agent.player.pay(agent, event.reward)
        else:
            match.owed[event.agent] = match.owed.get(event.agent, 0.0) + event.reward

    def _settle(self, agent: Agent) -> None:
        agent.player.settle(agent)
        self._notified[agent.player] = None

    def _enter(self, match: Match, name: Hashable) -> Agent:
        if name in match.gone:  # it is born again
            self._settle(match.gone.pop(name))
        team = match.away if match.away and not match.is_home(name) else match.home
        match.agents[name] = Agent(name, match.env, team.player_for(name, self._games[match.env]))
        return match.agents[name]


@contextmanager
def opened_games(
    config: EnvConfig,
    tuple_agents: bool,
    count: int,
    offered: Mapping[str, object] | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[list[Game]]:
    maker, games = maker_for(config, offered), []
    closers: Closers = []
    try:
        for row in range(count):
            games.append(open_game(maker.starting_at(row), tuple_agents))
            closers.append(getattr(games[-1].env, "close", lambda: None))
            on_progress()
        yield games
    finally:
        close_in_time(closers)


def _located(call: Callable[[Any], list[Event]], argument: Any, env: int) -> list[Event]:
    """Calls a game, and has any error say which env it came from."""
    try:
        return call(argument)
    except EnvFault as error:
        raise EnvFault(f"env {env}: {error}") from None
    except Exception as error:
        error.add_note(f"(in the {call.__name__} of env {env})")
        raise
