"""Defines the interface that every kind of env is adapted to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AutoresetMode

from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import ACHIEVED, MASK, Leaf
from actorlearner.envs.adapters.infos import Info, Infos, numbers_in
from actorlearner.envs.adapters.step_arrays import StepArrays, all_leaves
from actorlearner.errors import UsageError

Seeds = list[int | None]
Options = list[dict[str, object] | None]
# Each env's `close` is noted as soon as the env is made, so that a failed start closes what there is.
Closers = list[Callable[[], object]]


class NoSuchAttribute(AttributeError):
    """An env lacks what was asked for by name. Any other AttributeError is a fault in the env."""


@dataclass
class EnvDescription:
    observation_space: Space
    action_space: Space
    autoreset_mode: AutoresetMode
    metadata: dict[str, Any]
    render_mode: str | None
    left_out: Sequence[str] = ()  # the wrappers that were taken out, so that training gets the env's own rewards
    declares_mode: bool = True  # or else `autoreset_mode` is only Gymnasium's default

    def require_same_spaces(self, other: "EnvDescription | Env", env: int) -> None:
        for name in ("observation_space", "action_space"):
            ours, theirs = getattr(self, name), getattr(other, name)
            # A user's own kind of space may not define equality.
            if ours != theirs and not any(leaf.dtype.hasobject for leaf in all_leaves(ours)):
                raise UsageError(f"env {env} has the {name} {theirs}, but another has {ours}. Give all the same.")


class Adapter(ABC):
    """Steps `size` envs. `reset` and `recv` leave their results in `arrays`, and return the infos.

    In SAME_STEP mode an ended env's info is that of its reset, with the step's under "final_info".
    """

    arrays: StepArrays

    def __init__(self, size: int, description: EnvDescription) -> None:
        self.size = size
        self.description = description
        self.first_env = 0  # the number that messages give to row 0

    def allocate(self, leaves: list[Leaf]) -> None:
        """Makes the arrays, for these leaves of the observation."""
        self.arrays = StepArrays(leaves, lambda shape, dtype: np.zeros((self.size, *shape), dtype))

    @abstractmethod
    def reset(self, seeds: Seeds, options: Options, mask: np.ndarray | None = None) -> Infos:
        """Resets the envs in `mask`, or all of them."""

    def send(self, actions: object) -> None:
        """Starts a step, with actions nested as Gymnasium's vector envs take them."""
        self._actions = actions

    @abstractmethod
    def recv(self) -> Infos:
        """Finishes the step."""

    def ask(self, question: str, rows: list[int] | None, *args: object) -> Any:
        """Returns the answers for `rows`, or for every env, wherever the envs live.

        The questions are the methods `get_attr`, `has_attr`, `is_data`, `set_attr`, `call`, `is_wrapped`, `render`,
        `truncate`, `examine` and `action_masks` of the adapter that holds the envs. Each takes a list of rows, and
        looks through wrappers.
        """
        return getattr(self, question)(list(range(self.size)) if rows is None else rows, *args)


class LocalAdapter(Adapter):
    """Holds its envs in this process, and so can answer questions about them.

    One that is made `for_training` keeps of an episode's end only what an `EnvBatch` reads.
    """

    def __init__(self, size: int, description: EnvDescription, for_training: bool) -> None:
        super().__init__(size, description)
        self.for_training = for_training

    @abstractmethod
    def get_attr(self, rows: list[int], name: str) -> list[object]: ...

    @abstractmethod
    def examine(self, rows: list[int], function: Callable[..., object]) -> list[object]:
        """Returns what a function makes of each env, or of the vector env that it is part of."""

    def has_attr(self, rows: list[int], name: str) -> list[bool]:
        try:
            self.get_attr(rows, name)
        except AttributeError:
            return [False] * len(rows)
        return [True] * len(rows)

    def is_data(self, rows: list[int], name: str) -> list[bool]:
        """Returns whether an attribute is known to be no method."""
        return [False] * len(rows)

    def call(self, rows: list[int], name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        """Returns the results of a method, or the values of an attribute that cannot be called."""
        results = []
        for found in self.get_attr(rows, name):
            # In training each env may keep and change its arguments, whichever envs share its process.
            own, named = deepcopy((args, kwargs)) if self.for_training and (args or kwargs) else (args, kwargs)
            results.append(found(*own, **named) if callable(found) else found)
        return results

    def truncate(self, rows: list[int]) -> list[bool]:
        """Has the next step end these envs' episodes, and returns whether it will. A vector env resets by itself."""
        return [False] * len(rows)

    def render(self, rows: list[int]) -> list[object]:
        return self.call(rows, "render", (), {})

    def action_masks(self, rows: list[int], actions: Actions) -> np.ndarray | list[np.ndarray]:
        """Returns what the envs' `action_masks` method gives, as one flat mask for each row."""
        return [actions.flat_mask(mask) for mask in self.call(rows, "action_masks", (), {})]

    def _final_info(self, row: int, info: Info) -> Info:
        """Returns a copy of an episode's last info, which the env's reset may overwrite."""
        if not self.for_training:
            return deepcopy(info) if info else {}
        kept: Info = numbers_in(info)
        if not self.arrays.terminated[row]:  # the learner bootstraps from this state, over its legal actions
            if self.has_attr([row], "action_masks")[0]:
                kept[MASK] = self.action_masks([row], Actions(self.description.action_space))[0]
            elif MASK in info:
                kept[MASK] = Actions(self.description.action_space).flat_mask(info[MASK])
        return kept

    def _finals_to_keep(self) -> np.ndarray:
        """Returns which envs' final observations are wanted."""
        return self.arrays.ended() if self._keeps_terminal() else self.arrays.truncated > self.arrays.terminated

    def _keeps_terminal(self) -> bool:
        """Returns whether a terminal state's observation is wanted. In training only hindsight replay reads it."""
        return not self.for_training or ACHIEVED in self.arrays.observations.arrays


def layers(env: object, inner: str = "env") -> list[Any]:
    """Returns an env's wrappers from the outside in, and then the env."""
    found = [env]
    while getattr(env, "unwrapped", env) is not env and hasattr(env, inner):
        found.append(env := getattr(env, inner))
    return found
