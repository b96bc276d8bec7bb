"""Acts through the native kernels, which have far less overhead than torch at an actor's sizes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from actorlearner.fast import structs
from actorlearner.fast.native.binding import STRUCTS, Kernels, Struct
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import EpsilonGreedy, JointEpsilonGreedy
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK


class NativeSampling(TorchActing):
    """Runs the network in torch, and draws and scores the actions natively."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(policy, positions, seed, deterministic)
        slots, actions = len(positions), policy.head.actions
        self._kernels = kernels
        self._joint = policy.head if isinstance(policy.head, JointEpsilonGreedy) else None
        self._explores = isinstance(policy.head, EpsilonGreedy) and not deterministic
        self._epsilons = np.zeros(slots, np.float32)  # by slot
        self._row_epsilons = np.zeros(slots, np.float32)  # like the arrays below, by row of the last `submit`
        self._log_std = np.zeros(actions.continuous, np.float32)
        self._mask = np.ones((slots, actions.logits), bool) if policy.spaces.mask else None
        self._log_prob = np.zeros(slots, np.float32)
        drawn: dict[str, np.ndarray] = {
            "discrete": np.zeros((slots, len(actions.sizes)), np.int64),
            "continuous": np.zeros((slots, actions.continuous), np.float32),
        }
        self._drawn = {name: drawn[name] for name in actions.layout()}
        self._arrays = {
            "mask": self._mask,
            "epsilon": self._row_epsilons if deterministic or self._explores else None,
            "log_prob": self._log_prob,
            **drawn,
        }
        self._random = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)
        self._samplers: dict[int, Struct] = {}  # by the number of rows

    def begin(self) -> None:
        if self._explores:
            self._epsilons[:] = self.policy.epsilons(self._positions)
        if (log_std := self.policy.head.log_std) is not None:
            self._log_std[:] = log_std.detach().cpu().numpy()
        self._memory: dict[Any, Any] = {}  # the features of the last screens, which hold for these weights only
        self._scores: list[np.ndarray] = []

    def reseed(self, seed: int) -> None:
        self._random[0] = seed

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        rows = len(self._positions if slots is None else slots)
        if self._mask is not None:
            mask = observations[MASK]
            self._mask[:rows] = self._joint.own_mask(torch.from_numpy(mask)).numpy() if self._joint else mask
        if self._explores:
            self._row_epsilons[:rows] = self._epsilons if slots is None else self._epsilons[slots]
        self._draw(observations, slots, rows)
        self._actions = {name: array[:rows].copy() for name, array in self._drawn.items()}
        if self._joint:
            self._actions["discrete"] = self._joint.env_indices(torch.from_numpy(self._actions["discrete"]))
        self._scores.append(self._log_prob[:rows].copy())

    def log_probs(self) -> np.ndarray:
        return self._scores[-1]

    def finish(self, rollout: Rollout) -> None:
        rollout.log_prob[:] = self._scores

    def _sampler(self, rows: int) -> Struct:
        if rows not in self._samplers:
            arrays = {name: None if array is None else array[:rows] for name, array in self._arrays.items()}
            head = structs.head_struct(self.policy.head, self._log_std)
            self._samplers[rows] = STRUCTS["Sampler"](head=head, slots=rows, random=self._random, **arrays)
        return self._samplers[rows]

    @torch.no_grad()
    def _draw(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None, rows: int) -> None:
        policy: Any = self.policy
        policy.memory = self._memory if slots is None else None
        try:
            outputs = self._forward(self._tensors(observations), slots)
        finally:
            policy.memory = None
        self._kernels.run(STRUCTS["Draw"](sampler=self._sampler(rows), outputs=outputs.cpu().contiguous().numpy()))


class NetworkCalls:
    """Runs a policy's MLP in the kernels, with a call that is described once for each number of rows.

    `describe_network` returns None where the kernels cannot run it. `describe_call` takes its struct and the inputs.
    """

    def __init__(
        self,
        kernels: Kernels,
        policy: Policy,
        slots: int,
        describe_network: Callable[[structs.NativeInputs], Struct | None],
        describe_call: Callable[[Struct, np.ndarray], Struct],
    ) -> None:
        self._kernels = kernels
        self._describe_network = describe_network
        self._describe_call = describe_call
        self._inputs = structs.NativeInputs(policy)
        self._obs = np.zeros((slots, self._inputs.columns), np.float32)
        self._watch = structs.Watch(policy)
        self._network: Any = None
        self._calls: dict[int, Struct] = {}

    @property
    def usable(self) -> bool:
        return self._network is not None

    def refresh(self) -> None:
        """Takes in what may have changed since the last rollout."""
        self._inputs.refresh()
        if self._watch.changed():
            self._network = self._describe_network(self._inputs)
            self._calls = {}

    def run(self, observations: Mapping[str, np.ndarray], rows: int) -> None:
        if rows not in self._calls:
            self._calls[rows] = self._describe_call(self._network, self._obs[:rows])
        self._obs[:rows] = self._inputs.rows(observations, (rows,))
        self._kernels.run(self._calls[rows])


class NativeActing(NativeSampling):
    """Runs an MLP natively too, always in fp32, so that a step is one call."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(kernels, policy, positions, seed, deterministic)
        self._network = NetworkCalls(kernels, policy, len(positions), self._describe_network, self._describe_call)

    def _describe_network(self, inputs: structs.NativeInputs) -> Struct | None:
        return None if structs.network_obstacle(self.policy) else structs.network_struct(self.policy.network, inputs)

    def _describe_call(self, network: Struct, obs: np.ndarray) -> Struct:
        return STRUCTS["Act"](network=network, sampler=self._sampler(len(obs)), obs=obs)

    def begin(self) -> None:
        super().begin()
        self._network.refresh()

    def _draw(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None, rows: int) -> None:
        if self._network.usable:
            self._network.run(observations, rows)
        else:
            super()._draw(observations, slots, rows)
