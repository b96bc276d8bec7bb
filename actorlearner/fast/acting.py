"""Acts in NumPy, which has far less overhead than torch at an actor's sizes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from actorlearner.fast.modules import mlp_parameters
from actorlearner.fast.numpy_mlp import NumpyMLP
from actorlearner.fast.sampling import Sampler, bounded
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import EpsilonGreedy
from actorlearner.policy.inputs import CLIP, Input, Normalised, OneHot
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK


class NumpySampling(TorchActing):
    """Runs the network in torch, and draws actions in NumPy."""

    def __init__(self, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool = False) -> None:
        super().__init__(policy, positions, seed, deterministic)
        self._sampler = Sampler(policy.head, np.random.default_rng([seed, 1]))

    def begin(self) -> None:
        head = self.policy.head
        self._greedy: np.ndarray | None = np.zeros(()) if self._deterministic else None
        if isinstance(head, EpsilonGreedy) and not self._deterministic:
            self._greedy = self.policy.epsilons(self._positions)
        self._log_std = None if head.log_std is None else head.log_std.detach().cpu().numpy().copy()
        self._memory: dict[Any, Any] = {}  # the features of the last screens, which hold for these weights only
        self._outputs: list[np.ndarray] = []

    def submit(self, observations: Mapping[str, np.ndarray]) -> None:
        outputs = bounded(self.forward(observations))
        if self._greedy is None:
            self._outputs.append(outputs)
        self._actions = self._sampler.draw(outputs, observations.get(MASK), self._log_std, self._greedy)

    def finish(self, rollout: Rollout) -> None:
        if not self._outputs:
            rollout.log_prob[:] = 0
            return
        rows = rollout.log_prob.size
        actions = {name: array.reshape(rows, -1) for name, array in rollout.actions.items()}
        mask = rollout.obs[MASK][:-1].reshape(rows, -1) if MASK in rollout.obs else None
        rollout.log_prob.flat = self._sampler.log_prob(np.concatenate(self._outputs, 1), mask, self._log_std, actions)

    @torch.no_grad()
    def forward(self, observations: Mapping[str, np.ndarray]) -> np.ndarray:
        policy: Any = self.policy
        policy.memory = self._memory
        try:
            outputs, _, self._state = policy(self._tensors(observations), self._state)
        finally:
            policy.memory = None
        return outputs.cpu().numpy()


class NumpyActing(NumpySampling):
    """Runs a plain MLP in NumPy too, always in fp32."""

    def begin(self) -> None:
        super().begin()
        parameters = mlp_parameters(self.policy.network, 0, slice(-1))
        self._mlp = NumpyMLP(parameters, self.policy.blueprint.config.activation, len(self._positions))
        ends = np.cumsum([math.prod(each.shape) for each in self.policy.input_of.values()])
        inputs = zip(self.policy.input_of.items(), np.split(self._mlp.inputs, ends[:-1]), strict=True)
        self._writers = [(key, _writer(normalise, rows)) for (key, normalise), rows in inputs]

    def forward(self, observations: Mapping[str, np.ndarray]) -> np.ndarray:
        for key, write in self._writers:
            write(observations[key].reshape(len(observations[key]), -1).T)
        return self._mlp.forward()


def _writer(normalise: Input, out: np.ndarray) -> Callable[[np.ndarray], object]:
    """Returns `normalise` in NumPy, flat and transposed: from [entries, N] into `out` [features, N]."""
    if isinstance(normalise, OneHot):
        offsets = normalise.offsets.numpy()[:, None]

        def write(x: np.ndarray) -> None:
            out[:] = 0
            out[x.astype(np.int64) + offsets, np.arange(x.shape[1])] = 1

    elif isinstance(normalise, Normalised):
        mean, scale = (each.numpy().reshape(-1, 1) for each in (normalise.mean, normalise.scale))

        def write(x: np.ndarray) -> None:
            np.multiply(np.subtract(x, mean, out=out, dtype=np.float32), scale, out=out)
            if not normalise.is_screen:
                out.clip(-CLIP, CLIP, out=out)

    else:
        return lambda x: np.multiply(x, np.float32(normalise.factor), out=out)
    return write
