"""Shows a recurrent policy its last action and reward, as leaves beside the observation's. It imports no torch."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from actorlearner.data.rollout import Array
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import Leaf

REWARD = "@last_reward"
LAST = {"discrete": "@last_choice", "continuous": "@last_action"}
_FLOAT = np.dtype(np.float32)


def leaves(actions: Actions, sees: Collection[str]) -> list[Leaf]:
    """Returns the leaves for what --core-sees names. All are 0 at an episode's start, so choices count from 1."""
    found = []
    if "action" in sees and actions.sizes:
        key = LAST["discrete"]
        sizes = tuple(size + 1 for size in actions.sizes)
        found.append(Leaf(key, (len(sizes),), _FLOAT, (key,), sizes=sizes, starts=(0,) * len(sizes)))
    if "action" in sees and actions.continuous:
        key = LAST["continuous"]
        found.append(Leaf(key, (actions.continuous,), _FLOAT, (key,), low=-1, high=1))
    return found + [Leaf(REWARD, (1,), _FLOAT, (REWARD,))] * ("reward" in sees)


def among(stored: Iterable[Leaf]) -> list[Leaf]:
    """Returns those of a rollout's leaves that `leaves` has made."""
    return [leaf for leaf in stored if leaf.key == REWARD or leaf.key in LAST.values()]


def remembered(actions: Mapping[str, Array], keys: Collection[str]) -> dict[str, Array]:
    """Returns flat actions as the values of those leaves that are among the `keys`."""
    return {
        LAST[name]: array + 1.0 if name == "discrete" else array.clip(-1, 1)
        for name, array in actions.items()
        if LAST[name] in keys
    }


def shown(raw: Mapping[str, Array], last: Mapping[str, Array], first: Array | None) -> dict[str, Array]:
    """Returns observations together with the `last` action and reward, which are 0 where an episode starts."""
    return {**raw, **{key: array + 0 if first is None else array * ~first[:, None] for key, array in last.items()}}
