"""Describes an MLP with a squashed Gaussian head to the native kernels, and acts with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.fast import structs
from actorlearner.fast.acting import NetworkCalls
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
        self._network = NetworkCalls(kernels, policy, slots, self._describe_network, self._describe_call)
        self._arrays: dict[str, np.ndarray] = {
            "epsilon": np.zeros(slots, np.float32),
            "actions": np.zeros((slots, policy.spaces.actions.continuous), np.float32),
            "log_prob": np.zeros(slots, np.float32),
        }
        self._random = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)

    def _describe_network(self, inputs: structs.NativeInputs) -> Struct | None:
        return None if obstacle(self.policy) else policy_struct(self.policy, inputs)

    def _describe_call(self, network: Struct, obs: np.ndarray) -> Struct:
        return STRUCTS["SquashedAct"](
            policy=network,
            slots=len(obs),
            deterministic=self._deterministic,
            random=self._random,
            obs=obs,
            **{name: array[: len(obs)] for name, array in self._arrays.items()},
        )

    def begin(self) -> None:
        self._network.refresh()
        if not self._network.usable:
            super().begin()
        self._epsilons = self.policy.epsilons(self._positions)
        self._scores: list[np.ndarray] = []

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self._random[0] = seed

    def submit(self, observations: Mapping[str, np.ndarray], slots: np.ndarray | None = None) -> None:
        if not self._network.usable:
            super().submit(observations, slots)
            return
        arrays, rows = self._arrays, len(self._positions if slots is None else slots)
        arrays["epsilon"][:rows] = self._epsilons if slots is None else self._epsilons[slots]
        self._network.run(observations, rows)
        self._actions = {"continuous": arrays["actions"][:rows].copy()}
        self._scores.append(arrays["log_prob"][:rows].copy())

    def log_probs(self) -> np.ndarray:
        return self._scores[-1] if self._network.usable else super().log_probs()

    def finish(self, rollout: Rollout) -> None:
        if self._network.usable:
            rollout.log_prob[:] = self._scores
        else:
            super().finish(rollout)
