"""Takes DQN's gradient steps natively, many sampled batches in one call."""

import math

import numpy as np
from torch import Tensor, nn

from actorlearner.algorithms.base import Metrics
from actorlearner.algorithms.dqn import DQN
from actorlearner.algorithms.feeds.samples import Transitions
from actorlearner.data.spaces.observations import MASK
from actorlearner.fast import structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS
from actorlearner.fast.native_network import as_stored, network_struct, view
from actorlearner.fast.updates import NO_REPLAYED_CORE, NativeReplayUpdate


class NativeQLearning(NativeReplayUpdate):
    mirrors = DQN
    algorithm: DQN

    @classmethod
    def obstacle(cls, algorithm: DQN) -> str | None:
        if getattr(algorithm.policy.network, "towers", [])[1:] and not algorithm.config.duelling:
            return "the separate critic is unused"  # and torch leaves unused weights alone, even with weight decay
        if algorithm.policy.state_size:
            return NO_REPLAYED_CORE
        return super().obstacle(algorithm) or structs.towers_obstacle(algorithm.policy, algorithm.target)

    def modules(self) -> list[nn.Module]:
        return [self.algorithm.policy, self.algorithm.target]

    def describe(self) -> None:
        super().describe()
        self.target = network_struct(self.algorithm.target, self.inputs)
        pairs = zip(self.algorithm.policy.network.parameters(), self.algorithm.target.parameters(), strict=True)
        self.copies = [STRUCTS["Copy"](size=new.numel(), source=_flat(new), target=_flat(old)) for new, old in pairs]

    def learn(self, joined: Transitions, size: int) -> Metrics:
        config = self.algorithm.config
        transitions = self.transition_fields(joined, size)
        head = self.algorithm.policy.head
        transitions["actions"] = head.own_indices(joined.actions).numpy()
        figures = np.zeros((len(joined.weights) // size, CONSTANTS["Q_FIGURES"]))
        call = STRUCTS["QUpdate"](
            network=self.network,
            target=self.target,
            copy_count=len(self.copies),
            copies=self.copies,
            head=self.head,
            optimiser=self.optimiser.struct(self.sums.function),
            next_mask=head.own_mask(joined.next_obs[MASK]).numpy() if MASK in joined.next_obs else None,
            **transitions,
            huber_delta=math.inf if config.huber_delta is None else config.huber_delta,
            double_q=config.double_q,
            duelling=config.duelling,
            updates=self.algorithm.optimiser.updates,
            target_period=config.target_period,
            figures=figures,
        )
        self.kernels.run(call)
        self.count(figures[:, CONSTANTS["Q_GRADIENT_NORM"]])
        total, mean_q, norm = figures[-1].tolist()
        return {"loss/q": total, "loss/total": total, "learner/mean_q": mean_q, "learner/gradient_norm": norm}


def _flat(parameter: Tensor) -> np.ndarray:
    return view(as_stored(parameter, parameter).view(-1))
