"""Targets and advantages, as pure functions of time-major tensors [T, B].

Row t is the transition from s_t to its true successor, whose value is `next_values[t]`: at a time limit, that of
the final observation. Termination removes the bootstrap. Termination or truncation cuts the trace.
"""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Returns", "gae", "vtrace"]

Discount = float | Tensor  # of every step, or of each


class Returns(NamedTuple):
    targets: Tensor
    advantages: Tensor


@torch.no_grad()
def gae(
    *,
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: Discount,
    lam: float,
) -> Returns:
    """Returns generalised advantage estimates (Schulman et al. 2016), with lambda-returns as targets."""
    deltas = _one_step(rewards, next_values, terminated, gamma) - values
    advantages = _accumulate(deltas, gamma * lam * _goes_on(terminated, truncated, deltas))
    return Returns(advantages + values, advantages)


@torch.no_grad()
def vtrace(
    *,
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    log_rhos: Tensor,
    gamma: Discount,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    pg_rho_max: float | None = 1.0,
) -> Returns:
    """Returns the targets and advantages of V-trace (Espeholt et al. 2018). `log_rhos` is log pi - log mu.

    The advantage looks ahead through lam * target + (1 - lam) * value, so that on-policy it equals GAE for every
    lam. With `pg_rho_max=None` it carries no importance weight, for a loss that applies its own.
    """
    rhos = log_rhos.exp()
    deltas = _one_step(rewards, next_values, terminated, gamma) - values
    decay = gamma * lam * _goes_on(terminated, truncated, deltas)
    errors = _accumulate(rhos.clamp(max=rho_max) * deltas, decay * rhos.clamp(max=c_max))
    deltas[:-1].addcmul_(decay[:-1], errors[1:])
    return Returns(values + errors, deltas if pg_rho_max is None else rhos.clamp(max=pg_rho_max) * deltas)


@torch.no_grad()
def n_step_targets(
    *, rewards: Tensor, bootstrap_values: Tensor, terminated: Tensor, truncated: Tensor, gamma: Discount, n: int
) -> Tensor:
    """Adds up to n rewards and then a bootstrap. The window ends early with its episode, or with the arrays."""
    one_step = _one_step(rewards, bootstrap_values, terminated, gamma)
    goes_on = ~torch.logical_or(terminated, truncated)[:-1]
    earlier = gamma[:-1] if isinstance(gamma, Tensor) else gamma
    targets = one_step
    for _ in range(min(n, len(rewards)) - 1):
        longer = torch.where(goes_on, rewards[:-1] + earlier * targets[1:], one_step[:-1])
        targets = torch.cat([longer, one_step[-1:]])
    return targets


def greedy_values(chooser: Tensor, judge: Tensor) -> Tensor:
    """Returns `judge`'s value of `chooser`'s best action (van Hasselt et al. 2016), from [..., A] to [...]."""
    return judge.gather(-1, chooser.argmax(-1, keepdim=True)).squeeze(-1)


def _one_step(rewards: Tensor, next_values: Tensor, terminated: Tensor, gamma: Discount) -> Tensor:
    # Filled and not multiplied, so that whatever stands there is ignored, NaN too.
    ahead = next_values.masked_fill(terminated.bool(), 0)
    return rewards.addcmul(gamma, ahead) if isinstance(gamma, Tensor) else rewards.add(ahead, alpha=gamma)


def _goes_on(terminated: Tensor, truncated: Tensor, like: Tensor) -> Tensor:
    return torch.logical_or(terminated, truncated).logical_not_().to(like.dtype)


def _accumulate(terms: Tensor, decay: Tensor) -> Tensor:
    """Solves x[t] = terms[t] + decay[t] * x[t + 1], in log2(T) passes that each double the reach."""
    total, reach = terms.clone(), 1
    while reach < len(terms):
        total[:-reach] += decay[: len(terms) - reach] * total[reach:]
        decay = decay[:-reach] * decay[reach:]
        reach *= 2
    return total
