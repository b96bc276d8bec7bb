"""Defines what an off-policy algorithm is given to learn from."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from actorlearner import returns


class Transitions(NamedTuple):
    """Holds N sampled windows of up to n steps."""

    obs: dict[str, Tensor]  # [N, ...]
    actions: Any  # [N, n]; a dict of "discrete" and "continuous" where the action has both
    rewards: Tensor  # [n, N]; the rows after a window's last are to be ignored
    last: Tensor  # [n, N], true at the window's last step
    terminated: Tensor  # [N], at that step
    next_obs: dict[str, Tensor]  # [N, ...], after that step
    weights: Tensor  # [N], that undo the bias of priorities
    errors: list[Tensor]  # the algorithm appends the size of each transition's error

    @property
    def reward(self) -> Tensor:
        """Returns the reward of each window's first step, [N]."""
        return self.rewards[0]

    def targets(self, next_values: Tensor, gamma: float) -> Tensor:
        """Returns the n-step targets, [N], given the values of `next_obs`."""
        steps = {"rewards": self.rewards, "bootstrap_values": next_values.expand_as(self.rewards)}
        ends = {"terminated": self.last & self.terminated, "truncated": self.last}
        return returns.n_step_targets(**steps, **ends, gamma=gamma, n=len(self.rewards))[0]


class Samples(Iterator[Transitions]):
    """Yields the minibatches that a batch of rollouts has earned, each of `size` transitions."""

    def __init__(self, draw: Callable[[int], Iterator[Transitions]], size: int) -> None:
        self.size = size
        self._draw = draw
        self._one_by_one = draw(1)

    def __next__(self) -> Transitions:
        return next(self._one_by_one)

    def joined(self, most: int) -> Iterator[Transitions]:
        """Yields the same minibatches instead, but up to `most` of them end to end, which takes less time."""
        return self._draw(most)
