"""Decides which policy plays which agent, and which agents are on one side."""

import logging
import re
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from actorlearner.config.schema import EnvConfig, GameConfig
from actorlearner.data.rollout import POLICY
from actorlearner.data.spaces import Role, Spaces, listed
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.games import Game
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
_MOST_TOLD_APART = 64  # agents of one policy, by default: their inputs grow with the square of their number
_MOST_REMEMBERED = 10_000  # agents, in an env that keeps making up new names


def policies_for(game: Game, config: GameConfig, env: EnvConfig) -> dict[str, Spaces]:
    """Returns the spaces of each policy, by name, for a game that has just been reset."""
    own = {agent: _spaces_of(game, agent, env.room) for agent in game.agents()}
    if not own:
        raise UsageError("the env has no agents after its reset. List them in `agents` and `possible_agents`.")
    state = game.state_space() if config.central_critic else None
    infos = game.infos()
    masked = {agent for agent in own if MASK in (infos.get(agent) or {})}
    found = {}
    for name, agents in _groups(own, config.policy_map).items():
        first = own[agents[0]]
        for agent in agents:
            if not first.plays_like(own[agent]):
                raise UsageError(
                    f"--policy-map gives {agents[0]} and {agent} one policy, but the first has {first}, and the other "
                    f"{own[agent]}. Give them a policy each, or drop --policy-map."
                )
        # An agent that is unborn, or waits for its turn, has had no chance to show a mask.
        unseen = game.takes_turns or not set(agents) & set(game.env.agents)
        has_mask = first.actions.sizes and (masked.intersection(agents) or (masked and unseen))
        seats = config.max_agents or (max(8, 2 * len(agents)) if game.is_open_ended else len(agents))
        seats = seats if game.is_open_ended else min(seats, len(agents))
        names = tuple(map(str, agents))
        role = Role(names, seats, state, names if _are_told_apart(names, game, config) else ())
        mask = "info" if has_mask else None
        found[name] = Spaces(first.observation_space, first.action_space, mask, 1, role, **env.room)  # type: ignore[arg-type]
    return found


def _are_told_apart(agents: Sequence[str], game: Game, config: GameConfig) -> bool:
    """Says whether the policy of these agents gets an input that says which of them moves.

    Rivals who move in turn, as in board and card games, see the game from their own seats and should play it alike.
    An env that does not list its agents makes their names up.
    """
    if config.agent_ids != "auto":
        return config.agent_ids == "on" and len(agents) > 1
    are_rivals_in_turn = config.has_opponents and game.takes_turns and len(sides_of(agents)) == len(agents)
    return 1 < len(agents) <= _MOST_TOLD_APART and not (are_rivals_in_turn or game.is_open_ended)


class Lineup:
    """Finds the policy for any agent, be it one that the env did not list."""

    def __init__(self, policy_spaces: Mapping[str, Spaces], policy_map: Sequence[str] = ()) -> None:
        self._spaces = policy_spaces
        self._policy_map = policy_map
        self._listed = {agent: name for name, each in policy_spaces.items() if each.role for agent in each.role.agents}
        self._found: dict[Hashable, str] = {}

    def policy_of(self, agent: Hashable, game: Game) -> str:
        if agent not in self._found:
            if len(self._found) > _MOST_REMEMBERED:
                self._found.clear()
            room = next(iter(self._spaces.values())).room
            self._found[agent] = self._find(str(agent), _spaces_of(game, agent, room))
            if (known := self._spaces[self._found[agent]].agent_ids) and str(agent) not in known:
                _warn_of_new_agents(known)
        return self._found[agent]

    def require_all(self, game: Game) -> None:
        """Raises an error unless each agent that a game lists after its reset has a policy."""
        for agent in game.agents():
            self.policy_of(agent, game)

    def _find(self, agent: str, own: Spaces) -> str:
        named = self._listed.get(agent) or _mapped(agent, self._policy_map)
        if named and named not in self._spaces:
            raise UsageError(
                f"--policy-map gives {agent} the policy {named}, which no agent had when the run began. "
                "List all agents in the env's `possible_agents`, or map them by a pattern."
            )
        candidates = [named] if named else list(self._spaces)
        for name in candidates:
            if own.plays_like(self._spaces[name]):
                return name
        known = "; ".join(f"{name} has {self._spaces[name]}" for name in candidates)
        raise UsageError(f"no policy can play {agent}, which has {own}: {known}.")


def sides_of(agents: Sequence[Hashable]) -> list[str]:
    """Returns the teams, if names such as red_0 and blue_0 show any. Otherwise each agent is a side."""
    teams = list(dict.fromkeys(map(_stem, agents)))
    return teams if len(teams) > 1 else list(map(str, agents))


def side_of(agent: Hashable, sides: Sequence[str]) -> str:
    return stem if (stem := _stem(agent)) in sides else str(agent)


@cache
def _warn_of_new_agents(known: tuple[str, ...]) -> None:
    log.warning(f"the game has new agents for the policy that tells {listed(known)} apart. They act as the average one")


def _stem(agent: Hashable) -> str:
    return re.sub(r"[_ -]?\d+$", "", str(agent))


def _spaces_of(game: Game, agent: Hashable, room: Mapping[str, Any]) -> Spaces:
    try:
        return Spaces(game.env.observation_space(agent), game.env.action_space(agent), **room)
    except UsageError as error:
        raise UsageError(f"{agent}: {error}") from None


def _mapped(agent: str, policy_map: Sequence[str]) -> str | None:
    """Returns the policy that --policy-map names for an agent. The first pattern that matches counts."""
    for entry in policy_map:
        pattern, _, name = entry.rpartition("=")
        if not pattern:
            return POLICY if entry == "shared" else agent
        if fnmatchcase(agent, pattern):
            return name
    return None


def _groups(own: Mapping[Hashable, Spaces], policy_map: Sequence[str]) -> dict[str, list[Hashable]]:
    groups: dict[str, list[Hashable]] = {}
    if policy_map:
        names = ", ".join(map(str, own))
        for pattern in filter(None, (entry.rpartition("=")[0] for entry in policy_map)):
            if not any(fnmatchcase(str(agent), pattern) for agent in own):
                raise UsageError(f"--policy-map: {pattern} matches none of the agents {names}.")
        for agent in own:
            if not (name := _mapped(str(agent), policy_map)):
                raise UsageError(f"--policy-map gives {agent} no policy. Add '{agent}=NAME', or end with '*=NAME'.")
            groups.setdefault(name, []).append(agent)
        return groups
    alike: dict[Hashable, list[Hashable]] = {}  # by their first agent
    for agent, spaces in own.items():
        alike.setdefault(next((first for first in alike if own[first].plays_like(spaces)), agent), []).append(agent)
    stems = [_stem(first) for first in alike]
    for (first, agents), stem in zip(alike.items(), stems, strict=True):
        groups[POLICY if len(alike) == 1 else stem if stem and stems.count(stem) == 1 else str(first)] = agents
    return groups
