"""Heads turn a network's outputs, [outputs, N], into actions, [N, n], and score them."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.spaces.actions import Actions

# The logit of an illegal action. It is finite, so that its probability times its logarithm is zero.
ILLEGAL = -1e30
LOG_STD_RANGE = (-10.0, 2.0)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
LARGEST_OUTPUT = 1e15


def bounded(outputs: Tensor) -> Tensor:
    """Makes outputs finite, since a policy that has diverged must still act inside the space."""
    return outputs.nan_to_num().clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT)


class Head(nn.Module):
    """Makes independent categorical choices from the first outputs, and a diagonal Gaussian from the rest."""

    cells: Tensor | None
    real: Tensor

    def __init__(self, actions: Actions, log_std: float | None) -> None:
        super().__init__()
        self.actions = actions
        self.outputs = actions.outputs
        self.log_std = None
        if actions.continuous and log_std is not None:
            self.log_std = nn.Parameter(torch.full((actions.continuous,), log_std))
        # For choices of unequal sizes: which logit fills each cell of [choices, largest size], and which are real.
        real = np.arange(max(actions.sizes, default=0)) < np.array(actions.sizes)[:, None]
        for name, array in (("cells", real.cumsum().reshape(real.shape) - 1), ("real", real[..., None])):
            self.register_buffer(name, None if real.all() else torch.tensor(array), persistent=False)

    def choices(self, outputs: Tensor, mask: Tensor | None = None, fill: float = ILLEGAL) -> Tensor:
        """Returns the logits as [choices, largest size, N]. `mask` is [N, logits]."""
        logits = outputs if self.log_std is None else outputs[: self.actions.logits]
        if mask is not None:
            logits = logits.masked_fill(~mask.T, fill)
        if self.cells is None:
            return logits.reshape(len(self.actions.sizes), -1, logits.shape[-1])
        return logits[self.cells].masked_fill(~self.real, fill)

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of `actions` and the entropy, each [N] and summed over the action's parts."""
        scores = []
        if self.actions.sizes:
            log_probs = self.choices(outputs, mask).log_softmax(1)
            chosen = log_probs.gather(1, actions["discrete"].T[:, None])
            scores.append((chosen.sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))))
        if self.log_std is not None:
            log_std = self.log_std.clamp(*LOG_STD_RANGE)
            noise = (actions["continuous"].T - outputs[self.actions.logits :]) * (-log_std).exp()[:, None]
            spread = (log_std + LOG_ROOT_2PI).sum()
            scores.append((-0.5 * noise.square().sum(0) - spread, (spread + 0.5 * len(log_std)).expand(noise.shape[1])))
        return scores[0] if len(scores) == 1 else (scores[0][0] + scores[1][0], scores[0][1] + scores[1][1])

    def mode(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Returns the likeliest actions."""
        actions = {"discrete": self.choices(outputs, mask).argmax(1).T} if self.actions.sizes else {}
        return actions | ({"continuous": outputs[self.actions.logits :].T} if self.actions.continuous else {})

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """Draws actions. A head for off-policy learning takes a random one with the chance `epsilon`, [] or [N]."""
        uniform = torch.rand(outputs.shape, generator=generator, device=outputs.device).clamp(2**-25, 1 - 2**-24)
        noise = -(-uniform.log()).log()  # with Gumbel noise, the largest logit is a draw from the softmax
        if self.log_std is not None:
            std = self.log_std.clamp(*LOG_STD_RANGE).exp()
            noise[self.actions.logits :] = torch.special.ndtri(uniform[self.actions.logits :]) * std[:, None]
        return self.mode(outputs + noise, mask)

    def explore(
        self, actions: dict[str, Tensor], mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        """Replaces each action, with the chance `epsilon`, by one that is uniform among the legal ones."""
        first = next(iter(actions.values()))
        uniform = torch.rand(self.actions.outputs + 1, len(first), generator=generator, device=first.device)
        random, chosen = Head.mode(self, 2 * uniform[1:] - 1, mask), uniform[0] < epsilon
        return {name: torch.where(chosen[:, None], random[name], array) for name, array in actions.items()}


class EpsilonGreedy(Head):
    """Reads the outputs as action values, and takes the best action but for a chance of a random one.

    A duelling network adds the same to every value of a choice, so its largest output is its best action too.
    """

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        return self.explore(self.mode(outputs, mask), mask, epsilon, generator)


HEADS = {"auto": Head, "epsilon_greedy": EpsilonGreedy}
