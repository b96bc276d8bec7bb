"""Has a function play one env, episode by episode. It sees the observations whole, as the env gives them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from actorlearner import processes
from actorlearner.config.scenarios import Scenario
from actorlearner.config.schema import EnvConfig
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.adapter import LocalAdapter
from actorlearner.envs.adapters.infos import Info, per_env
from actorlearner.envs.adapters.step_arrays import Columns, all_leaves, split_rows
from actorlearner.envs.backends import alone, open_batch, starting
from actorlearner.envs.scripts import Script


class Moment(NamedTuple):
    """Holds what a reset or a step has given. A reset has no action."""

    observation: Any
    info: Info
    mask: object = None  # unless the observation has it
    action: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    capped: bool = False


class SingleEnv:
    def __init__(self, config: EnvConfig, seed: int, offered: Mapping[str, object]) -> None:
        here = replace(config, env_backend="auto") if config.env_backend == "process" else config
        with starting(config):
            self._batch = open_batch(alone(here), 1, seed, offered)
        self.spaces = self._batch.spaces
        adapter = self._batch.adapter
        assert isinstance(adapter, LocalAdapter)
        adapter.for_training = False  # so that it keeps all of an episode's end
        adapter.allocate(all_leaves(self.spaces.observation_space))
        self._adapter = adapter

    def close(self) -> None:
        self._batch.close()

    def play(self, script: Script, scenario: Scenario, cap: int) -> Iterator[Moment]:
        """Yields an episode's reset, and then its steps, up to `cap` of them."""
        adapter = self._adapter
        arrays = adapter.arrays
        processes.seed_globals(scenario.seed)
        info = per_env(adapter.reset([scenario.seed], [scenario.options]), 1)[0]
        yield (now := Moment(self._read(arrays.observations), info, self._mask(info)))
        for length in range(1, cap + 1):
            masks = {} if now.mask is None else {MASK: now.mask}
            action = script(now.observation, now.info, episode_start=length == 1, reward=now.reward, **masks)
            adapter.send(batch := self._as_batch(script, action))
            info = per_env(adapter.recv(), 1)[0]
            ended = bool(arrays.ended()[0])
            info = info.get("final_info", info) if ended else info
            now = Moment(
                observation=self._read(arrays.final_observations if arrays.has_final[0] else arrays.observations),
                info=info,
                mask=now.mask if ended else self._mask(info),  # the env may have been reset by now
                action=split_rows(self.spaces.action_space, batch, 1)[0],
                reward=float(arrays.rewards[0]),
                terminated=bool(arrays.terminated[0]),
                truncated=bool(arrays.truncated[0]),
                capped=length == cap and not ended,
            )
            yield now
            if ended:
                return

    def _read(self, columns: Columns) -> object:
        return split_rows(self.spaces.observation_space, columns.read(self.spaces.observation_space), 1)[0]

    def _mask(self, info: Info) -> object:
        if self.spaces.mask == "method":
            return self._adapter.action_masks([0], self.spaces.actions)[0]
        return None if self.spaces.mask else info.get(MASK)

    def _as_batch(self, script: Script, action: Any) -> object:
        actions = self.spaces.actions
        script.flat(action, actions)

        def part(path: tuple[Any, ...]) -> np.ndarray:
            space = actions.parts[path]
            return as_array(reduce(getitem, path, action)).astype(space.dtype).reshape(1, *space.shape)

        return actions.nest(part, actions.space)
