"""Turns a NEXT_STEP or DISABLED batch into a SAME_STEP one, by resetting the envs that have just ended."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from actorlearner.envs.pool.infos import Info, per_env
from actorlearner.envs.pool.native import Native
from actorlearner.envs.pool.table import Layout, Table

_TRIAL_STEPS = 32


def step_and_reset(host: Native, table: Table) -> list[Info]:
    infos = per_env(host.step(table), host.count)
    ended = table.ended()
    if not ended.any():
        return infos
    for final, latest in zip(table.final_observations.arrays, table.observations.arrays, strict=True):
        final[ended] = latest[ended]
    table.has_final[:] = ended
    if any(infos):
        infos = deepcopy(infos)  # the reset may overwrite what they hold
    observations, info = host.env.reset(options={"reset_mask": ended.copy()})
    table.observations.write(observations, ended)
    fresh = per_env(info, host.count)
    for row in np.flatnonzero(ended):
        infos[row] = {**fresh[row], "final_info": infos[row]}
    return infos


def is_certain(host: Native) -> bool:
    """Whether the batch is known to reset in part, with no trial."""
    return type(host.env) in (SyncVectorEnv, AsyncVectorEnv)


def works(host: Native) -> bool:
    """Tries it, which spoils the batch: some accept a `reset_mask` and reset every env all the same."""
    description, count = host.description, host.count
    table = Table(Layout(description.observation_space, description.action_space, count), range(count), None)
    actions = batch_space(description.action_space, count)
    actions.seed(0)
    host.reset(table, list(range(count)), [None] * count, None)
    moved = count == 1
    for _ in range(_TRIAL_STEPS):
        before = deepcopy(table.observations.arrays)
        table.actions.write(actions.sample())
        host.step(table)
        after = deepcopy(table.observations.arrays)
        kept = ~table.ended()
        kept[0] = False
        try:
            host.reset(table, [None] * count, [None] * count, ~kept)
        except Exception:
            return False
        if not _same(after, table.observations.arrays, kept):
            return False
        # An env that stands still would look the same after a reset, and one that has ended is reset anyway.
        moved = moved or not _same(before, after, kept) or bool(table.ended().all())
    return moved


def _same(these: list[Any], those: list[Any], rows: np.ndarray) -> bool:
    return all(np.array_equal(a[rows], b[rows]) for a, b in zip(these, those, strict=True))
