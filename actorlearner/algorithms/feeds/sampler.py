"""Draws minibatches of transitions from a replay buffer, whatever has filled it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from actorlearner.algorithms.feeds.buffer import Buffer, Windows
from actorlearner.algorithms.feeds.device import DeviceMover
from actorlearner.algorithms.feeds.priorities import Priorities
from actorlearner.algorithms.feeds.rewards import RewardScaler
from actorlearner.algorithms.feeds.samples import Transitions
from actorlearner.data.rollout import DURATION

DRAWN_AT_ONCE = 64  # minibatches


@dataclass(frozen=True)
class TransitionSampler:
    """Draws n-step windows, scales their rewards, and moves them to the device."""

    size: int  # of a minibatch
    n_step: int
    read: Callable[[Buffer, np.ndarray, int], Windows]  # as they are stored, or as hindsight relabels them
    priorities: Priorities
    rewards: RewardScaler
    mover: DeviceMover
    rng: np.random.Generator

    def draw(self, buffer: Buffer, count: int, together: int) -> Iterator[Transitions]:
        """Yields `count` minibatches, up to `together` of them end to end."""
        for first in range(0, count, DRAWN_AT_ONCE):
            drawn = buffer.sample((min(DRAWN_AT_ONCE, count - first), self.size), self.rng)
            for start in range(0, len(drawn), together):
                yield self._gather(buffer, drawn[start : start + together])

    def _gather(self, buffer: Buffer, drawn: np.ndarray, sequences: np.ndarray | None = None) -> Transitions:
        """Returns the minibatches at the places `drawn` [minibatches, N], end to end."""
        windows = self.read(buffer, drawn.ravel(), self.n_step)
        errors: list[Tensor] = []
        weights = self.priorities.hand_out(buffer, drawn, errors, sequences)
        with self.mover.moving() as move:
            actions = {kind: move(array) for kind, array in windows.actions.items()}
            return Transitions(
                obs={key: move(array) for key, array in windows.obs.items()},
                actions=actions if len(actions) > 1 else next(iter(actions.values())),
                rewards=move(self.rewards.scaled(windows.rewards, windows.costs)),
                last=move(windows.last),
                terminated=move(windows.terminated),
                next_obs={key: move(array) for key, array in windows.next_obs.items()},
                weights=move(weights),
                errors=errors,
                durations=move(windows.timing[DURATION]) if windows.timing else None,
            )
