"""Describes an MLP with a squashed Gaussian head to the native kernels, and acts with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.fast import structs
from actorlearner.fast.native.binding import STRUCTS, Kernels, Struct
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import LOG_STD_RANGE, SquashedGaussian
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout


def obstacle(policy: Any) -> str | None:
    """Returns why the kernels cannot run the policy, if they cannot."""
    found = structs.network_obstacle(policy, heads=(SquashedGaussian,))
    return found or ("the network has a separate critic" if len(policy.network.towers) > 1 else None)


def policy_struct(policy: Any, inputs: structs.NativeInputs, offsets: structs.Offsets | None = None) -> Struct:
    network = policy.network
    last = structs.layer_struct(network.output, offsets)
    return STRUCTS["SquashedPolicy"](
        inputs=inputs.struct,
        mlp=structs.mlp_struct(list(network.towers[0].branches[0].encoder), last, offsets),
        actions=policy.spaces.actions.continuous,
        log_std_offset=policy.head.log_std_offset,
        log_std_min=LOG_STD_RANGE[0],
        log_std_max=LOG_STD_RANGE[1],
    )


class NativeSquashedActing(TorchActing):
    """Takes a step in one call, always in fp32."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(policy, positions, seed, deterministic)
        slots = len(positions)
        self._kernels = kernels
        self._inputs = structs.NativeInputs(policy)
        self._arrays: dict[str, np.ndarray] = {
            "obs": np.zeros((slots, self._inputs.columns), np.float32),
            "epsilon": np.zeros(slots, np.float32),
            "actions": np.zeros((slots, policy.spaces.actions.continuous), np.float32),
            "log_prob": np.zeros(slots, np.float32),
        }
        self._random = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)
        self._watch = structs.Watch(policy)
        self._network: Struct | None = None
        self._calls: dict[int, Struct] = {}  # by the number of rows

    def begin(self) -> None:
        if self._watch.changed():
            self._network = None if obstacle(self.policy) else policy_struct(self.policy, self._inputs)
            self._calls = {}
        if self._network is None:
            super().begin()
        self._inputs.refresh()
        self._epsilons = self.policy.epsilons(self._positions)
        self._scores: list[np.ndarray] = []

    def _describe(self, rows: int) -> Struct:
        return STRUCTS["SquashedAct"](
            policy=self._network,
            slots=rows,
            deterministic=self._deterministic,
            random=self._random,
            **{name: array[:rows] for name, array in self._arrays.items()},
        )

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        if self._network is None:
            super().submit(observations, slots)
            return
        arrays, rows = self._arrays, len(self._positions if slots is None else slots)
        if rows not in self._calls:
            self._calls[rows] = self._describe(rows)
        arrays["obs"][:rows] = self._inputs.rows(observations, (rows,))
        arrays["epsilon"][:rows] = self._epsilons if slots is None else self._epsilons[slots]
        self._kernels.run(self._calls[rows])
        self._actions = {"continuous": arrays["actions"][:rows].copy()}
        self._scores.append(arrays["log_prob"][:rows].copy())

    def log_probs(self) -> np.ndarray:
        return super().log_probs() if self._network is None else self._scores[-1]

    def finish(self, rollout: Rollout) -> None:
        if self._network is None:
            super().finish(rollout)
        else:
            rollout.log_prob[:] = self._scores
