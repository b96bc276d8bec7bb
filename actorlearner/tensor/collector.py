"""Collects rollouts of tensor envs on their device, which is waited for once, at a rollout's end."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actorlearner import fast, hardware
from actorlearner.collector import ActorIdentity, Collector, RolloutWriter
from actorlearner.config.schema import Config, EnvConfig
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout
from actorlearner.tensor import opening
from actorlearner.tensor.acting import SharedMemoryActing, TensorActing
from actorlearner.tensor.actions import TensorActions
from actorlearner.tensor.batch import Tensors
from actorlearner.tensor.scores import by_step

log = logging.getLogger(__name__)


class TensorWriter(RolloutWriter):
    """Notes for every slot what it would bootstrap from, and picks out the truncated ones when the rollout ends."""

    envs: Any  # a TensorBatch
    _acting: Any
    _obs: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._actions = TensorActions(self._spec.actions, self.envs.device)
        self._told_of_stand_in = False

    def begin(self, version: int) -> None:
        super().begin(version)
        # For each step: observations, recurrent states, and whether they are the env's true final ones.
        self._bootstraps: list[tuple[Tensors, Tensor, bool]] = []

    def _allocate(self) -> Rollout:
        device = self.envs.device
        return self._spec.allocate().map(
            lambda array: torch.empty(array.shape, dtype=hardware.dtype(array.dtype, device), device=device)
        )

    def _array(self, array: np.ndarray) -> Tensor:
        return hardware.tensor(array, self.envs.device)

    def act(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        self._bootstraps.append((self._obs, self._acting.state(), False))
        self._acting.submit(self._obs)
        actions = self._acting.result()
        for name, tensor in actions.items():
            rollout.actions[name][t] = tensor
        self.envs.send(self._actions.for_env(actions))
        rollout.inference_seconds += time.perf_counter() - start

    def observe(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        step = self.envs.recv()
        stepped = time.perf_counter()
        rollout.reward[t] = step.reward
        rollout.terminated[t] = step.terminated
        rollout.truncated[t] = step.truncated
        rollout.valid[t] = step.valid
        if step.final_obs is not None:
            final = {key: tensor.clone() for key, tensor in self._acting.prepare_final(step.final_obs).items()}
            self._bootstraps[t] = final, self._acting.state(), True
        self._obs = self._acting.prepare(step.obs, step.terminated | step.truncated | ~step.valid)
        self._store(t + 1)
        rollout.env_seconds += stepped - start
        rollout.inference_seconds += time.perf_counter() - stepped

    def finish(self, length: int) -> Rollout:
        start = time.perf_counter()
        rollout = self._rollout if length == self._spec.length else self._rollout.head(length)
        self._next_step += length
        self._acting.finish(rollout)
        scored = time.perf_counter()
        rollout.episodes, rollout.faults = self.envs.take()
        self._pick_finals(rollout)
        rollout.inference_seconds += scored - start
        rollout.env_seconds += time.perf_counter() - scored
        return rollout

    def _pick_finals(self, rollout: Rollout) -> None:
        cut = rollout.truncated > rollout.terminated
        if not (picked := [(*self._bootstraps[t], slots) for t, slots in by_step(cut).items()]):
            return
        rollout.final_obs = {key: torch.cat([obs[key][slots] for obs, _, _, slots in picked]) for key in rollout.obs}
        rollout.final_state = torch.cat([state[slots] for _, state, _, slots in picked])
        rollout.final_index = cut.nonzero()
        if not (self._told_of_stand_in or all(is_true for _, _, is_true, _ in picked)):
            self._told_of_stand_in = True
            log.info('the env gives no info["final_obs"], so a time limit bootstraps from the observation before it')


class TensorCollector(Collector):
    """Plays tensor envs with the learner's own policy."""

    writer_class = TensorWriter

    def __init__(
        self, policy: Policy, config: Config, identity: ActorIdentity, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        def make_acting(slots: np.ndarray, seed: int) -> Any:
            positions = np.linspace(0, 1, len(slots))
            if policy.device.type == "cpu" and config.compute.fast:
                return SharedMemoryActing(fast.acting_for(policy, config.compute, positions, seed, False))
            return TensorActing(policy, positions, seed)

        spec = policy.rollout_spec(config.actor.rollout_length, config.actor.envs_per_actor)
        super().__init__(config, identity, spec, make_acting, on_progress)

    @staticmethod
    def open_batch(config: EnvConfig, size: int, seed: int, offered: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        return opening.open_batch(config, size, offered)
