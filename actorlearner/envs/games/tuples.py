"""Presents a Gymnasium env whose spaces are Tuples of agents as a PettingZoo `ParallelEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np

from actorlearner.data.spaces.observations import MASK
from actorlearner.envs import old_api
from actorlearner.errors import EnvFault, UsageError


class TupleAsParallel:
    """Names the agents agent_0, agent_1 and so on. A reward or a flag that is one value holds for them all."""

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
