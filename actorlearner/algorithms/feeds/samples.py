"""Defines what an off-policy algorithm is given to learn from."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from actorlearner import returns
from actorlearner.data.rollout import discounts
from actorlearner.policy.outputs import Output, Outputs
from actorlearner.policy.policy import Policy


class Sequences(NamedTuple):
    """Holds the B sequences of T observations that a recurrent core must run, to reach N sampled transitions."""

    obs: dict[str, Tensor]  # [T * B, ...]
    state: Tensor  # [B, S], that the actor had before the first
    resets: Tensor  # [T, B], on the host: true where the state is cleared afterwards
    rows: Tensor  # [N], where each transition's `obs` lies among the T * B
    next_rows: Tensor  # [N], and its `next_obs`
    kept: Output | None = None  # what the policy made of them, once `Transitions.unrolled` has asked

    def outputs(self, rows: Tensor, policy: Policy, network: nn.Module | None) -> Outputs:
        """Returns the outputs in some `rows`."""
        whole = self.kept if self.kept and network is None else policy(self.obs, self.state, self.resets, network)
        features = None if whole.features is None else whole.features.index_select(0, rows)
        picked = Output(whole.outputs.index_select(1, rows), whole.values.index_select(0, rows), whole.state, features)
        return Outputs(picked, rows.shape)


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
    sequences: Sequences | None = None  # for a recurrent policy
    durations: Tensor | None = None  # [n, N], where steps take unequal time

    @property
    def reward(self) -> Tensor:
        """Returns the reward of each window's first step, [N]."""
        return self.rewards[0]

    def evaluate(self, policy: Policy, network: nn.Module | None = None) -> Outputs:
        """Returns the policy's outputs for `obs`. A recurrent one remembers the steps that came before."""
        if self.sequences is None:
            return policy.evaluate(self.obs, network)
        return self.sequences.outputs(self.sequences.rows, policy, network)

    def evaluate_next(self, policy: Policy, network: nn.Module | None = None) -> Outputs:
        """Returns the policy's outputs for `next_obs`. At a time limit it still remembers the episode."""
        if self.sequences is None:
            return policy.evaluate(self.next_obs, network)
        return self.sequences.outputs(self.sequences.next_rows, policy, network)

    def unrolled(self, policy: Policy) -> "Transitions":
        """Runs a recurrent policy once, and returns a copy whose `evaluate` and `evaluate_next` share that pass."""
        if self.sequences is None:
            return self
        kept = policy(self.sequences.obs, self.sequences.state, self.sequences.resets)
        return self._replace(sequences=self.sequences._replace(kept=kept))

    def targets(self, next_values: Tensor, gamma: float) -> Tensor:
        """Returns the n-step targets, [N], given the values of `next_obs`."""
        steps = {"rewards": self.rewards, "bootstrap_values": next_values.expand_as(self.rewards)}
        ends = {"terminated": self.last & self.terminated, "truncated": self.last}
        return returns.n_step_targets(**steps, **ends, gamma=discounts(gamma, self.durations), n=len(self.rewards))[0]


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
