"""Acts through the native kernels, which have far less overhead than torch at an actor's sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from actorlearner.fast import structs
from actorlearner.fast.native.binding import STRUCTS, Kernels
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import EpsilonGreedy
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK


class NativeSampling(TorchActing):
    """Runs the network in torch, and draws and scores the actions natively."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(policy, positions, seed, deterministic)
        slots, actions = len(positions), policy.spaces.actions
        self._kernels = kernels
        self._explores = isinstance(policy.head, EpsilonGreedy) and not deterministic
        self._epsilons = np.zeros(slots, np.float32)
        self._log_std = np.zeros(actions.continuous, np.float32)
        self._mask = np.ones((slots, actions.logits), bool) if policy.spaces.mask else None
        self._log_prob = np.zeros(slots, np.float32)
        drawn: dict[str, np.ndarray] = {
            "discrete": np.zeros((slots, len(actions.sizes)), np.int64),
            "continuous": np.zeros((slots, actions.continuous), np.float32),
        }
        self._drawn = {name: drawn[name] for name in actions.layout()}
        self._sampler = STRUCTS["Sampler"](
            head=structs.head_struct(policy.head, self._log_std),
            slots=slots,
            mask=self._mask,
            epsilon=self._epsilons if deterministic or self._explores else None,
            random=np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64),
            log_prob=self._log_prob,
            **drawn,
        )

    def begin(self) -> None:
        if self._explores:
            self._epsilons[:] = self.policy.epsilons(self._positions)
        if (log_std := self.policy.head.log_std) is not None:
            self._log_std[:] = log_std.detach().cpu().numpy()
        self._memory: dict[Any, Any] = {}  # the features of the last screens, which hold for these weights only
        self._scores: list[np.ndarray] = []

    def submit(self, observations: Mapping[str, np.ndarray]) -> None:
        if self._mask is not None:
            self._mask[:] = observations[MASK]
        self._draw(observations)
        self._actions = {name: array.copy() for name, array in self._drawn.items()}
        self._scores.append(self._log_prob.copy())

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = self._scores

    @torch.no_grad()
    def _draw(self, observations: Mapping[str, np.ndarray]) -> None:
        policy: Any = self.policy
        policy.memory = self._memory
        try:
            outputs, _, self._state = policy(self._tensors(observations), self._state)
        finally:
            policy.memory = None
        self._kernels.run(STRUCTS["Draw"](sampler=self._sampler, outputs=outputs.cpu().contiguous().numpy()))


class NativeActing(NativeSampling):
    """Runs an MLP natively too, always in fp32, so that a step is one call."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(kernels, policy, positions, seed, deterministic)
        self._inputs = structs.NativeInputs(policy)
        self._obs = np.zeros((len(positions), self._inputs.columns), np.float32)
        self._watch = structs.Watch(policy)
        self._call: Any = None

    def begin(self) -> None:
        super().begin()
        self._inputs.refresh()
        if self._watch.changed():
            self._call = None
            if not structs.network_obstacle(self.policy):
                network = structs.network_struct(self.policy.network, self._inputs)
                self._call = STRUCTS["Act"](network=network, sampler=self._sampler, obs=self._obs)

    def _draw(self, observations: Mapping[str, np.ndarray]) -> None:
        if self._call is None:
            super()._draw(observations)
        else:
            self._obs[:] = self._inputs.rows(observations, self._obs.shape[:1])
            self._kernels.run(self._call)
