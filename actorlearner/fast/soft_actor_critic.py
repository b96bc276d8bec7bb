"""Takes SAC's gradient steps natively, many sampled batches in one call."""

from typing import Any

import numpy as np
import torch
from torch import nn

from actorlearner.algorithms.base import Metrics
from actorlearner.algorithms.declarations import SoftActorCriticLoss
from actorlearner.fast import squashed, structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.fast.native_optimiser import NativeOptimiser, optimiser_obstacle
from actorlearner.fast.updates import NativeReplayUpdate, layers_obstacle
from actorlearner.feeds.replay import Transitions


class NativeSoftActorCritic(NativeReplayUpdate):
    @classmethod
    def obstacle(cls, algorithm: Any) -> str | None:
        policy, critics = algorithm.policy, algorithm.critics
        if found := squashed.obstacle(policy) or layers_obstacle(policy):
            return found
        if any(map(structs.has_hooks, [*critics.modules(), *algorithm.target.modules()])):
            return "a critic has hooks"
        trained = {
            algorithm.optimiser: [*policy.network.parameters(), algorithm.log_temperature],
            algorithm.critic_optimiser: list(critics.twins.parameters()),
        }
        if any(set(own) != {p for p in optimiser.parameters if p.requires_grad} for optimiser, own in trained.items()):
            return "a parameter is frozen"
        return next(filter(None, map(optimiser_obstacle, trained)), None)

    def modules(self) -> list[nn.Module]:
        algorithm = self.algorithm
        return [algorithm.policy, algorithm.critics, algorithm.target, nn.ParameterList([algorithm.log_temperature])]

    def describe(self) -> None:
        algorithm = self.algorithm
        self.optimiser = NativeOptimiser(algorithm.optimiser)
        self.critic_optimiser = NativeOptimiser(algorithm.critic_optimiser)
        self.policy = squashed.policy_struct(algorithm.policy, self.inputs, self.optimiser.offsets)
        self.critics = [_critic_struct(each, self.critic_optimiser.offsets) for each in algorithm.critics.twins]
        self.targets = [_critic_struct(each, None) for each in algorithm.target.twins]
        self.layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in algorithm.critics.modules())

    def learn(self, joined: Transitions, size: int, loss: SoftActorCriticLoss) -> Metrics:
        algorithm, transitions = self.algorithm, self.transition_fields(joined, size)
        figures = np.zeros((transitions["batches"], CONSTANTS["SOFT_FIGURES"]))
        updates = algorithm.critic_optimiser.updates
        call = STRUCTS["SoftUpdate"](
            policy=self.policy,
            critics=self.critics,
            targets=self.targets,
            layer_norm=self.layer_norm,
            log_temperature=structs.view(algorithm.log_temperature).reshape(1),
            log_temperature_at=self.optimiser.offsets[algorithm.log_temperature],
            optimiser=self.optimiser.struct(self.sums.function),
            critic_optimiser=self.critic_optimiser.struct(self.sums.function),
            **transitions,
            noise=torch.stack([algorithm.draw_noise(size) for _ in figures]).numpy(),
            updates=updates,
            figures=figures,
            **vars(loss),
        )
        self.kernels.run(call)
        of_policy = figures[-(updates + 1) % loss.policy_delay :: loss.policy_delay]
        self.count(figures[:, CONSTANTS["CRITIC_NORM"]], algorithm.critic_optimiser)
        self.count(of_policy[:, CONSTANTS["POLICY_NORM"]])
        return _critic_metrics(figures[-1]) | (self._policy_metrics(of_policy[-1], loss) if len(of_policy) else {})

    def _policy_metrics(self, figures: np.ndarray, loss: SoftActorCriticLoss) -> Metrics:
        names = "SOFT_POLICY_LOSS", "SOFT_VALUE_LOSS", "SOFT_ENTROPY", "LOG_TEMPERATURE", "POLICY_NORM"
        policy, value, entropy, log_temperature, norm = (float(figures[CONSTANTS[name]]) for name in names)
        temperature = log_temperature * (entropy - loss.wanted_entropy) / self.algorithm.optimiser.group.size
        return {
            "loss/policy": policy,
            "loss/temperature": temperature,
            "loss/value": value,
            "loss/total": policy + temperature + loss.value_coef * value,
            "learner/entropy": entropy,
            "learner/gradient_norm": norm,
        }


def _critic_metrics(figures: np.ndarray) -> Metrics:
    names = {
        "loss/critic": "CRITIC_LOSS",
        "learner/mean_q": "CRITIC_MEAN",
        "learner/gradient_norm_critic": "CRITIC_NORM",
    }
    return {name: float(figures[CONSTANTS[figure]]) for name, figure in names.items()}


def _critic_struct(critic: nn.Sequential, offsets: structs.Offsets | None) -> Struct:
    layers: list[Any] = [layer for layer in critic if not isinstance(layer, nn.LayerNorm)]
    return structs.mlp_struct(layers[:-1], structs.layer_struct(layers[-1], offsets), offsets)
