"""Takes DQN's gradient steps natively, many sampled batches in one call."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from actorlearner.algorithms.base import Metrics
from actorlearner.algorithms.declarations import QLoss
from actorlearner.fast import structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS
from actorlearner.fast.updates import NativeUpdate
from actorlearner.feeds.replay import Samples, Transitions
from actorlearner.spaces.observations import MASK


class NativeQLearning(NativeUpdate):
    replaces = "take_steps"

    @classmethod
    def obstacle(cls, algorithm: Any) -> str | None:
        if getattr(algorithm.policy.network, "towers", [])[1:] and not algorithm.declared_loss(0.0).duelling:
            return "the separate critic is unused"  # and torch leaves unused weights alone, even with weight decay
        return super().obstacle(algorithm)

    def modules(self) -> list[nn.Module]:
        return [self.algorithm.policy, self.algorithm.target]

    def describe(self) -> None:
        super().describe()
        self.target = structs.network_struct(self.algorithm.target, self.inputs)

    def run(self, batch: Samples, loss: QLoss) -> Metrics:
        metrics: Metrics = {}
        for transitions in self.in_chunks(batch):
            metrics = self._learn(transitions, batch.size, loss)
        return metrics

    def _learn(self, joined: Transitions, size: int, loss: QLoss) -> Metrics:
        steps, rows = joined.rewards.shape
        errors = np.empty(rows, np.float32)
        figures = np.zeros((rows // size, CONSTANTS["Q_FIGURES"]))
        call = STRUCTS["QUpdate"](
            network=self.network,
            target=self.target,
            head=self.head,
            optimiser=self.optimiser.struct(self.sums.function),
            threads=self.threads,
            batches=len(figures),
            size=size,
            steps=steps,
            obs=self.inputs.rows(joined.obs, (rows,)),
            next_obs=self.inputs.rows(joined.next_obs, (rows,)),
            next_mask=joined.next_obs[MASK].numpy() if MASK in joined.next_obs else None,
            **{name: getattr(joined, name).numpy() for name in ("actions", "rewards", "last", "terminated", "weights")},
            ranks=self.algorithm.optimiser.group.size,
            gamma=loss.gamma,
            huber_delta=math.inf if loss.huber_delta is None else loss.huber_delta,
            double_q=loss.double_q,
            duelling=loss.duelling,
            updates=self.algorithm.optimiser.updates,
            target_period=loss.target_period,
            errors=errors,
            figures=figures,
        )
        self.kernels.run(call)
        joined.errors.append(torch.from_numpy(errors))
        self.count(figures[:, CONSTANTS["Q_GRADIENT_NORM"]])
        total, mean_q, norm = figures[-1].tolist()
        return {"loss/q": total, "loss/total": total, "learner/mean_q": mean_q, "learner/gradient_norm": norm}
