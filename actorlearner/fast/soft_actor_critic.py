"""Takes SAC's gradient steps natively, many sampled batches in one call."""

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.algorithms.base import Metrics
from actorlearner.algorithms.feeds.samples import Transitions
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.sac import SAC, VALUE_COEF
from actorlearner.fast import squashed, structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.fast.native_network import (
    MOST_WEIGHTS,
    TOO_WIDE,
    Offsets,
    activation_of,
    hidden_layers,
    layer_struct,
    mlp_struct,
    view,
)
from actorlearner.fast.native_optimiser import OptimiserStructs
from actorlearner.fast.updates import NativeReplayUpdate, weights_obstacle


class NativeSoftActorCritic(NativeReplayUpdate):
    mirrors = SAC
    trial_options = {"pessimism": 0.5}  # by default it is 0 until an episode terminates
    algorithm: SAC

    @classmethod
    def obstacle(cls, algorithm: SAC) -> str | None:
        if any(map(structs.has_hooks, [*algorithm.critics.modules(), *algorithm.target.modules()])):
            return "a critic has hooks"
        trained: dict[Optimiser, list[Tensor]] = {
            algorithm.optimiser: [*algorithm.policy.network.parameters(), algorithm.log_temperature],
            algorithm.critic_optimiser: list(algorithm.critics.twins.parameters()),
        }
        if any(parameter.numel() >= MOST_WEIGHTS for parameters in trained.values() for parameter in parameters):
            return TOO_WIDE
        return squashed.obstacle(algorithm.policy) or weights_obstacle(trained)

    def modules(self) -> list[nn.Module]:
        algorithm = self.algorithm
        return [algorithm.policy, algorithm.critics, algorithm.target, nn.ParameterList([algorithm.log_temperature])]

    def describe(self) -> None:
        algorithm = self.algorithm
        self.optimiser = OptimiserStructs(algorithm.optimiser)
        self.critic_optimiser = OptimiserStructs(algorithm.critic_optimiser)
        self.policy = squashed.policy_struct(algorithm.policy, self.inputs, self.optimiser.offsets)
        self.critics = [_critic_struct(each, self.critic_optimiser.offsets) for each in algorithm.critics.twins]
        self.targets = [_critic_struct(each, None) for each in algorithm.target.twins]
        self.layer_norm = any(isinstance(layer, nn.LayerNorm) for layer in algorithm.critics.modules())

    def learn(self, joined: Transitions, size: int) -> Metrics:
        algorithm = self.algorithm
        delay = algorithm.config.policy_delay
        figures = np.zeros((len(joined.weights) // size, CONSTANTS["SOFT_FIGURES"]))
        updates = algorithm.critic_optimiser.updates
        call = STRUCTS["SoftUpdate"](
            policy=self.policy,
            critics=self.critics,
            targets=self.targets,
            layer_norm=self.layer_norm,
            log_temperature=view(algorithm.log_temperature).reshape(1),
            log_temperature_at=self.optimiser.offsets[algorithm.log_temperature],
            optimiser=self.optimiser.struct(self.sums.function),
            critic_optimiser=self.critic_optimiser.struct(self.sums.function),
            **self.transition_fields(joined, size),
            noise=torch.stack([algorithm.draw_noise(size) for _ in figures]).numpy(),
            updates=updates,
            figures=figures,
            pessimism=algorithm.pessimism,
            tau=algorithm.config.tau,
            policy_delay=delay,
            wanted_entropy=algorithm.wanted_entropy,
            value_coef=VALUE_COEF,
        )
        self.kernels.run(call)
        of_policy = figures[-(updates + 1) % delay :: delay]
        self.count(figures[:, CONSTANTS["CRITIC_NORM"]], algorithm.critic_optimiser)
        self.count(of_policy[:, CONSTANTS["POLICY_NORM"]])
        return _critic_metrics(figures[-1]) | (self._policy_metrics(of_policy[-1]) if len(of_policy) else {})

    def _policy_metrics(self, figures: np.ndarray) -> Metrics:
        names = "SOFT_POLICY_LOSS", "SOFT_VALUE_LOSS", "SOFT_ENTROPY", "LOG_TEMPERATURE", "POLICY_NORM"
        policy, value, entropy, log_temperature, norm = (float(figures[CONSTANTS[name]]) for name in names)
        temperature = log_temperature * (entropy - self.algorithm.wanted_entropy) / self.algorithm.optimiser.group.size
        return {
            "loss/policy": policy,
            "loss/temperature": temperature,
            "loss/value": value,
            "loss/total": policy + temperature + VALUE_COEF * value,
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


def _critic_struct(critic: nn.Module, offsets: Offsets | None) -> Struct:
    *hidden, last = (layer for layer in critic.children() if not isinstance(layer, nn.LayerNorm))
    return mlp_struct([*hidden_layers(hidden, offsets), layer_struct(last, offsets)], activation_of(hidden))
