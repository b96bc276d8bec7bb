"""Makes a head of an action distribution of the user's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from actorlearner.config import imports
from actorlearner.data.spaces import Spaces
from actorlearner.errors import UsageError
from actorlearner.policy import custom
from actorlearner.policy.heads import HEADS, Head


def head_for(reference: object, known: Spaces, log_std: float) -> Head:
    """Builds the head that --distribution names."""
    if not imports.is_plain_name(reference):
        return CustomHead(reference, known)
    if reference not in HEADS:
        raise UsageError(f"unknown distribution {reference!r}: use {', '.join(HEADS)} or an import path.")
    return HEADS[reference](known.actions, log_std)


class CustomHead(Head):
    """Holds a module that turns outputs [N, num_outputs] into a `torch.distributions.Distribution`."""

    def __init__(self, reference: object, known: Spaces) -> None:
        super().__init__(actions := known.actions, None)
        name = f"the distribution {imports.name_of(reference)}"
        if actions.sizes and actions.continuous:
            raise UsageError(f"--distribution needs actions that are all discrete or all continuous: {actions.space}.")
        self._kind = "discrete" if actions.sizes else "continuous"
        self._space: Any = spaces.Box(-1, 1, (actions.continuous,), np.float32)
        if actions.sizes:
            self._space = (
                spaces.MultiDiscrete(actions.sizes) if actions.sizes[1:] else spaces.Discrete(actions.sizes[0])
            )
        self.module: Any = custom.build(reference, "distribution", self._space)
        self._takes_mask = "mask" in imports.parameters(self.module.forward)
        if known.mask and not self._takes_mask:
            raise UsageError(f"the env has action masks, so {name} needs forward(outputs, mask=None).")
        if not isinstance(outputs := getattr(self.module, "num_outputs", None), int | np.integer):
            raise UsageError(f"{name} must set num_outputs, the number of outputs that it needs from the network.")
        self.outputs = int(outputs)
        try:
            shape = self.distribution(zeros := torch.zeros(self.outputs, 2)).sample().shape
            self.mode(zeros, None)
        except NotImplementedError:
            raise UsageError(f"{name} has no mode for deterministic actions. Give it a method mode(outputs).") from None
        if shape != (2, *self._space.shape):
            raise UsageError(f"{name} must sample {(2, *self._space.shape)} for two observations, not {tuple(shape)}.")

    def distribution(self, outputs: Tensor, mask: Tensor | None = None) -> torch.distributions.Distribution:
        return self.module(outputs.T, **self._mask_argument(mask))

    def score(self, outputs: Tensor, actions: Mapping[str, Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
        distribution = self.distribution(outputs, mask)
        log_prob = distribution.log_prob(actions[self._kind].reshape(-1, *self._space.shape))
        try:
            entropy = distribution.entropy()
        except NotImplementedError:  # one sample estimates it
            entropy = -(distribution.log_prob(distribution.rsample()) if distribution.has_rsample else log_prob)
        return _rows(log_prob).sum(1), _rows(entropy).sum(1)

    def probabilities(self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        if not isinstance(distribution := self.distribution(outputs, mask), torch.distributions.Categorical):
            raise UsageError("action_probabilities needs a --distribution that gives a Categorical. Use log_prob.")
        return _rows(distribution.probs)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        if hasattr(self.module, "mode"):
            return self._named(self.module.mode(outputs.T, **self._mask_argument(mask)))
        return self._named(self.distribution(outputs, mask).mode)

    def sample(
        self, outputs: Tensor, mask: Tensor | None, epsilon: Tensor, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        return self.explore(self._named(self.distribution(outputs, mask).sample()), mask, epsilon, generator)

    def _named(self, actions: Tensor) -> dict[str, Tensor]:
        return {self._kind: _rows(actions).long() if self.actions.sizes else _rows(actions).nan_to_num()}

    def _mask_argument(self, mask: Tensor | None) -> dict[str, Tensor]:
        return {"mask": mask} if mask is not None and self._takes_mask else {}


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], -1)
