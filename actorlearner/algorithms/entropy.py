"""Raises the weight of the entropy bonus while a policy grows certain sooner than the run's progress warrants."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK

_SPAN = 0.75  # the part of the run over which the target falls to zero
_LARGEST_WEIGHT = 0.3
_GAIN = 1.0  # how far the weight's logarithm moves in an update, for an error of the whole range of entropies


def largest_entropy(actions: Actions, rollout: Rollout) -> float:
    """Returns the entropy of a uniform choice among the legal actions, as a mean over a batch's steps."""
    if MASK not in rollout.obs:
        return sum(map(math.log, actions.sizes))
    legal = torch.from_numpy(as_array(rollout.obs[MASK])[:-1][as_array(rollout.counted)])
    return sum(float(legal[:, part].sum(1).clamp(min=1).log().mean().nan_to_num()) for part in actions.choices)


class EntropySteering:
    """Holds a factor for the entropy's weight. It is never below 1, and stays on its device so that nothing waits."""

    def __init__(self, target: float, weight: float, device: torch.device) -> None:
        self._target = target
        self._most = math.log(max(1.0, _LARGEST_WEIGHT / weight))
        self._progress = 0.0  # it never falls, so a resume with more steps does not raise the target again
        self._log_factor = torch.zeros((), device=device)

    @property
    def factor(self) -> Tensor:
        return self._log_factor.exp()

    def update(self, entropy: Tensor, progress: float) -> None:
        """Takes in the last update's entropy, as a fraction of the largest that it could have."""
        self._progress = max(self._progress, progress)
        shortfall = self._target * (1 - self._progress / _SPAN) - entropy
        self._log_factor = (self._log_factor + _GAIN * shortfall.nan_to_num()).clamp(0, self._most)

    def state_dict(self) -> dict[str, float]:
        return {"log_entropy_factor": float(self._log_factor), "entropy_progress": self._progress}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._log_factor.fill_(state["log_entropy_factor"])
        self._progress = state["entropy_progress"]
