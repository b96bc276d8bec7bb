"""Acts through the native kernels, which have far less overhead than torch at an actor's sizes."""

from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
import torch

from actorlearner.config.schema import ComputeConfig
from actorlearner.data.rollout import Array
from actorlearner.data.spaces.observations import MASK
from actorlearner.fast import squashed, structs
from actorlearner.fast.native import binding
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Kernels, Struct
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.fast.native_network import LEAST_LARGE_GRIDS, has_large_grid
from actorlearner.fast.network_trial import tried_towers
from actorlearner.policy.heads import EpsilonGreedy, JointEpsilonGreedy, SquashedGaussian
from actorlearner.policy.network import Network
from actorlearner.policy.policy import Cache, Policy
from actorlearner.policy.runner import Choice, Runner
from actorlearner.policy.step import TorchRunner, on_device

_MOST_CACHES = 4
_MOST_ROWS_CACHED = 64


def runner_for(policy: Policy, config: ComputeConfig, positions: np.ndarray, seed: int, deterministic: bool) -> Runner:
    """Returns the fastest runner that suits a policy."""
    can_draw = policy.device.type == "cpu" and not (structs.head_obstacle(policy) and squashed.obstacle(policy))
    if config.fast and can_draw and not isinstance(kernels := binding.load(), str):
        return NativeRunner(kernels, policy, positions, seed, deterministic)
    return TorchRunner(policy, positions, seed, deterministic)


class NativeRunner(TorchRunner):
    """Draws and scores actions natively. A network that the kernels have runs in the same call, always in fp32."""

    def __init__(self, kernels: Kernels, policy: Policy, positions: np.ndarray, seed: int, deterministic: bool) -> None:
        super().__init__(policy, positions, seed, deterministic)
        head = policy.head
        self.network: Struct | None = None  # its description, unless it runs in torch
        self._kernels = kernels
        self._is_squashed = isinstance(head, SquashedGaussian)
        self._explores = isinstance(head, EpsilonGreedy | SquashedGaussian) and not deterministic
        self._joint = head if isinstance(head, JointEpsilonGreedy) else None
        self._random = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)
        self._watch = structs.Watch(policy)
        self._inputs: NativeInputs | None = None
        self._allocate(len(positions))

    def _allocate(self, rows: int) -> None:
        """Makes the arrays that the kernels read and write, with room for so many rows."""
        actions = self.policy.head.actions
        self._log_prob = np.zeros(rows, np.float32)
        self._epsilon = np.zeros(rows, np.float32)
        self._mask = np.ones((rows, actions.logits), bool) if self.policy.mask_leaves else None
        self._drawn: dict[str, np.ndarray] = {
            "discrete": np.zeros((rows, len(actions.sizes)), np.int64),
            "continuous": np.zeros((rows, actions.continuous), np.float32),
        }
        self._names = list(actions.layout())
        self._obs = np.zeros((rows, self._inputs.columns if self._inputs else 0), np.float32)
        self._state = np.zeros((rows, self.policy.state_size), np.float32)
        self._calls: dict[tuple[int, bool], Struct] = {}  # by the number of rows, and whether the critic runs

    def refresh(self) -> None:
        super().refresh()
        policy = self.policy
        self._caches: dict[int, Cache] = {}  # by the number of rows
        if self._watch.changed():
            self.network = self._inputs = None
            obstacle = (squashed.obstacle if self._is_squashed else structs.network_obstacle)(policy)
            towers = None if obstacle else tried_towers(self._kernels, policy, policy.network)
            if towers and (len(self._positions) >= LEAST_LARGE_GRIDS or not has_large_grid(towers.struct)):
                self._inputs = towers.inputs
                self.network = squashed.policy_struct(policy, towers.inputs) if self._is_squashed else towers.struct
            self._allocate(len(self._log_prob))
        if self._inputs:
            self._inputs.refresh()
        if self._explores:
            self._slot_epsilons = self.epsilons(None).numpy()

    def reseed(self, seed: int) -> None:
        self._random[0] = seed
        if self._is_squashed and not self._inputs:
            super().reseed(seed)

    def choose(self, obs: Mapping[str, Array], core: Array, slots: np.ndarray | None) -> Choice:
        if self._is_squashed and not self._inputs:
            return super().choose(obs, core, slots)
        if (rows := len(core if slots is None else slots)) > len(self._log_prob):
            self._allocate(2 * rows)
        if self._mask is not None:
            self._mask[:rows] = self._joint.own_mask(torch.as_tensor(obs[MASK])) if self._joint else obs[MASK]
        if self._explores:
            self._epsilon[:rows] = self._slot_epsilons if slots is None else self._slot_epsilons[slots]
        recurrent = self.policy.state_size > 0
        # A separate critic runs only to move its state on, and only if it is given what it sees.
        key = rows, recurrent and obs.keys() >= self.policy.input_of.keys()
        if key not in self._calls:
            self._calls[key] = self._describe(*key)
        if self._inputs:
            self._obs[:rows] = self._inputs.rows(obs, (rows,))
            if recurrent:
                self._state[:rows] = core.numpy()
            self._kernels.run(self._calls[key])
            if recurrent:
                core = torch.from_numpy(self._state[:rows].copy())
        else:
            network = self.policy.network
            with torch.no_grad(), network.only_acting() if isinstance(network, Network) else nullcontext():
                output = self.policy(on_device(obs, self.policy.device), core, cache=self._cache(rows, slots))
            core = output.state
            self._kernels.run(STRUCTS["Draw"](sampler=self._calls[key], outputs=output.outputs.contiguous().numpy()))
        actions = {name: self._drawn[name][:rows].copy() for name in self._names}
        if self._joint:
            actions["discrete"] = self._joint.env_indices(torch.from_numpy(actions["discrete"])).numpy()
        return Choice(actions, self._log_prob[:rows].copy(), core)

    def _cache(self, rows: int, slots: np.ndarray | None) -> Cache | None:
        """Lets screens borrow features from the last step of as many rows. That is twice as fast, and takes memory."""
        if slots is None or (rows <= _MOST_ROWS_CACHED and len(self._caches) < _MOST_CACHES):
            self._caches.setdefault(rows, {})
        return self._caches.get(rows)

    def _describe(self, rows: int, runs_critic: bool) -> Struct:
        """Describes a whole step of so many rows or, for a network that runs in torch, its sampler."""
        shared = {"slots": rows, "random": self._random, "log_prob": self._log_prob[:rows]}
        if self._is_squashed:
            return STRUCTS["SquashedAct"](
                policy=self.network,
                deterministic=self._deterministic,
                obs=self._obs[:rows],
                epsilon=self._epsilon[:rows],
                actions=self._drawn["continuous"][:rows],
                **shared,
            )
        sampler = STRUCTS["Sampler"](
            head=structs.head_struct(self.policy.head),
            mask=None if self._mask is None else self._mask[:rows],
            epsilon=self._epsilon[:rows] if self._deterministic or self._explores else None,
            **{name: array[:rows] for name, array in self._drawn.items()},
            **shared,
        )
        if self.network is None:
            return sampler
        return STRUCTS["Act"](
            network=self.network,
            sampler=sampler,
            role=CONSTANTS["BOTH" if runs_critic else "POLICY"],
            obs=self._obs[:rows],
            state=self._state[:rows],
        )
