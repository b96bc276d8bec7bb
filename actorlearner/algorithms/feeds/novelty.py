"""Adds to the rewards of a run's first part a bonus for observations that have seldom been seen."""

import math
from collections.abc import Sequence

import numpy as np

from actorlearner.data.moments import Moments
from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces.observations import MASK, Leaf

_SPAN = 0.3  # the part of the run for which the bonus lasts
_MOST_STEPS = 1_000_000  # for which it lasts in a long run
_TELLING_BATCHES = 5  # for which it lasts once the rewards tell the way
_MOST_FLAT_COSTS = 3
_CELLS = 2**16
_DIRECTIONS = 4  # of the grid, onto which observations with more entries are projected
_WIDTH = 0.5  # of a cell, in deviations
_SETTLED = 2000  # steps, after which the grid stays where it is
_LEAST_SPREAD = 0.3  # of the rarities, over their mean. Where all is equally well known, the bonus would be noise
_NO_REWARD = 0.1  # stands for the size of the rewards while all are zero


class Cells:
    """Sorts observations into the cells of a hash table: categories by their value, and numbers by a coarse grid."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        leaves = [leaf for leaf in leaves if not leaf.is_added]
        self._categories = [leaf for leaf in leaves if leaf.sizes]
        self._numbers = [leaf for leaf in leaves if not leaf.sizes and leaf.key != MASK]
        size = sum(math.prod(leaf.shape) for leaf in self._numbers)
        rng = np.random.default_rng(0)
        self._moments = Moments(size)
        self._projection = None if size <= _DIRECTIONS else rng.normal(size=(size, _DIRECTIONS))
        columns = sum(len(leaf.sizes) for leaf in self._categories) + min(size, _DIRECTIONS)
        self._multipliers = rng.integers(2**62, size=columns) * 2 + 1

    def of(self, rollout: Rollout) -> np.ndarray:
        """Returns the cell of each step's observation, [T, B]."""

        def rows(leaves: list[Leaf], dtype: type) -> list[np.ndarray]:
            return [rollout.obs[leaf.key][:-1].reshape(rollout.valid.size, -1).astype(dtype) for leaf in leaves]

        columns = rows(self._categories, np.int64)
        if self._numbers:
            columns.append(self._on_grid(np.concatenate(rows(self._numbers, float), 1)))
        return ((np.concatenate(columns, 1) @ self._multipliers >> 40) % _CELLS).reshape(rollout.valid.shape)

    def _on_grid(self, rows: np.ndarray) -> np.ndarray:
        rows[~np.isfinite(rows)] = 0
        if self._moments.count < _SETTLED:
            self._moments.add(rows, lambda sums: sums)
        varies = self._moments.variance > 0
        # An entry that has never changed is given a small deviation, so that any change leads to a new cell.
        rows = (rows - self._moments.mean) / np.where(varies, np.sqrt(self._moments.variance), _SETTLED**-0.5)
        if self._projection is not None:
            rows = rows @ self._projection / math.sqrt(max(1, varies.sum()))
        return np.floor(rows.clip(-1e9, 1e9) / _WIDTH).astype(np.int64)


def _tells_the_way(rewards: np.ndarray) -> bool:
    """Says whether rewards are more than a few flat costs, such as those of a step and a fall, and a goal's absence."""
    values = np.unique(rewards)
    return len(values) > _MOST_FLAT_COSTS or bool((values > 0).any())


class Novelty:
    """Pays one over the root of how often a cell has been visited (Strehl and Littman 2008; Tang et al. 2017).

    Each batch's bonus is centred, so that it favours neither long episodes nor short ones, and scaled, so that it does
    not vanish once a policy keeps to the cells that it knows. It would drown the rewards that it is there to find,
    so it soon ends once they tell the way, and otherwise fades. The rest of the run learns from the env's rewards
    alone. Each rank counts its own visits, and a resume counts anew.
    """

    def __init__(self, weight: float, leaves: Sequence[Leaf]) -> None:
        self._weight = weight
        self._cells = Cells(leaves)
        self._visits = np.zeros(_CELLS)
        self.spent = 0.0  # from 0 to 1. It never falls, so a resume with more steps does not bring the bonus back

    def added(self, rollout: Rollout, reward: np.ndarray, progress: float) -> np.ndarray:
        """Returns `reward` [T, B] with the bonus, which is in units of its root mean square."""
        if self.spent >= 1:
            return reward
        counted = rollout.counted
        told = _tells_the_way(rollout.reward[counted]) / _TELLING_BATCHES
        self.spent = max(self.spent + rollout.valid.size / _MOST_STEPS + told, progress / _SPAN)
        if self.spent >= 1 or not counted.any():
            return reward
        cells = self._cells.of(rollout)
        np.add.at(self._visits, cells[counted], 1)
        rarity = np.maximum(self._visits[cells], 1) ** -0.5
        mean = rarity[counted].mean()
        bonus = (rarity - mean) / max(rarity[counted].std(), _LEAST_SPREAD * mean) * counted
        size = math.sqrt(np.square(reward[counted], dtype=float).mean()) or _NO_REWARD
        return reward + (self._weight * min(1, 2 - 2 * self.spent) * size * bonus).astype(np.float32)
