"""Gives an env of RLlib's form the attributes by which PettingZoo's envs describe their agents."""

from collections.abc import Hashable, Mapping
from typing import Any

import gymnasium as gym

from actorlearner.errors import UsageError

ALL = "__all__"
NO_AGENTS = (ALL, "__common__")  # keys that speak of the whole game


class AgentDicts:
    """Finds the agents and their spaces wherever some version of RLlib keeps them. All else is the env's own."""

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
