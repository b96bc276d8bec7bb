"""The action distribution: independent categorical choices and a diagonal Gaussian. Outputs are [outputs, N]."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.spaces.actions import Actions

# The logit of an illegal action. Finite, so that its probability times its logarithm is zero.
ILLEGAL = -1e30
LOG_STD_RANGE = (-10.0, 2.0)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def padding(actions: Actions) -> tuple[np.ndarray, np.ndarray] | None:
    """For choices of unequal sizes: which logit fills each cell of [choices, largest size], and which are real."""
    if len(set(actions.sizes)) < 2:
        return None
    real = np.arange(max(actions.sizes)) < np.array(actions.sizes)[:, None]
    return real.cumsum().reshape(real.shape) - 1, real[..., None]


class Head(nn.Module):
    cells: Tensor | None
    real: Tensor

    def __init__(self, actions: Actions, log_std: float) -> None:
        super().__init__()
        self._actions = actions
        self.log_std = nn.Parameter(torch.full((actions.continuous,), log_std)) if actions.continuous else None
        for name, array in zip(("cells", "real"), padding(actions) or (None, None), strict=True):
            self.register_buffer(name, None if array is None else torch.tensor(array), persistent=False)

    def log_std_array(self) -> np.ndarray | None:
        return None if self.log_std is None else self.log_std.detach().cpu().numpy().copy()

    def choices(self, outputs: Tensor, mask: Tensor | None = None, fill: float = ILLEGAL) -> Tensor:
        """The logits as [choices, largest size, N]. `mask` is [N, logits]."""
        logits = outputs if self.log_std is None else outputs[: self._actions.logits]
        if mask is not None:
            logits = logits.masked_fill(~mask.T, fill)
        if self.cells is None:
            return logits.reshape(len(self._actions.sizes), -1, logits.shape[-1])
        return logits[self.cells].masked_fill(~self.real, fill)

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The log-probability of `actions` [N, n] and the entropy, each [N] and summed over the action's parts."""
        scores = []
        if self._actions.sizes:
            log_probs = self.choices(outputs, mask).log_softmax(1)
            chosen = log_probs.gather(1, actions["discrete"].T[:, None])
            scores.append((chosen.sum((0, 1)), -(log_probs.exp() * log_probs).sum((0, 1))))
        if self.log_std is not None:
            log_std = self.log_std.clamp(*LOG_STD_RANGE)
            noise = (actions["continuous"].T - outputs[self._actions.logits :]) * (-log_std).exp()[:, None]
            spread = (log_std + LOG_ROOT_2PI).sum()
            scores.append((-0.5 * noise.square().sum(0) - spread, (spread + 0.5 * len(log_std)).expand(noise.shape[1])))
        return scores[0] if len(scores) == 1 else (scores[0][0] + scores[1][0], scores[0][1] + scores[1][1])
