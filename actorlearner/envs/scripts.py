"""Calls a function of the user's that chooses actions: a rule to score or record, a teacher, or an opponent."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from actorlearner.config import imports
from actorlearner.data.spaces.actions import Actions, one_of
from actorlearner.data.spaces.observations import MASK
from actorlearner.errors import EnvFault, UsageError

RANDOM = "random"
_OFFERED = {"agent", "info", MASK, "episode_start", "reward"}


class Script:
    """Calls a function with an observation, and with those of the offered keywords that it names."""

    def __init__(self, reference: object, role: str) -> None:
        self._function: Callable[..., object] = imports.load(reference, role)
        self.name = f"the {role.removesuffix('s')} {imports.short_name(reference)}"
        if not callable(self._function) or isinstance(self._function, type):
            raise UsageError(f"{self.name} must be a function of an observation.")
        self._named = imports.parameters(self._function).keys() & _OFFERED

    @property
    def has_memory(self) -> bool:
        """Says whether it asks for what only a function that follows one episode has a use for."""
        return bool(self._named & {"episode_start", "reward"})

    def __call__(self, observation: object, info: Mapping[str, object], **offered: object) -> Any:
        if self._named:
            holder = observation if isinstance(observation, Mapping) else {}
            offered = {"info": info, MASK: holder.get(MASK, info.get(MASK))} | offered
        action = self._function(observation, **{name: offered[name] for name in self._named & offered.keys()})
        if action is None:
            raise UsageError(f"{self.name} returned no action.")
        return action

    def flat(self, action: object, actions: Actions) -> dict[str, np.ndarray]:
        """Returns one of its actions as a rollout holds a batch of them, or refuses one that is not of the space."""
        try:
            flat = actions.from_env(action, 1)
        except EnvFault:
            flat = {}
        if not flat or not all(np.isfinite(array).all() for array in flat.values()):
            raise UsageError(f"{self.name} returned {action!r:.200}, which is no action of {actions.space}.")
        return flat


def random_play(actions: Actions, seed: int) -> Callable[..., object]:
    """Returns a function that draws uniformly from the legal actions."""
    rng = np.random.default_rng(seed)

    def random(observation: object, action_mask: object) -> object:
        mask = None if action_mask is None else actions.flat_mask(action_mask)[None]
        return one_of(actions.for_env(actions.random(1, mask, rng)), 0)

    return random
