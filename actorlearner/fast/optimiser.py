"""Calls torch's optimisers as functions, since their classes import the compiler, which takes as long as torch."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from actorlearner.algorithms.optimiser import Optimiser, Rule, RuleState, TorchRule, gradients_of, scale_gradients
from actorlearner.config.schema import OptimiserConfig

_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "adamw": ("exp_avg", "exp_avg_sq"), "rmsprop": ("square_avg",)}


class FunctionalRule:
    """Does what `TorchRule` does, with the same state. Adam is fused, and clips and skips in the same kernel."""

    def __init__(self, parameters: list[Tensor], config: OptimiserConfig) -> None:
        self.config = config
        self.name = str(config.optimiser)
        self.betas = (0.0, 0.99) if self.name == "rmsprop" else (0.9, self.config.adam_beta2)
        self.weight_decay = 0.01 * (self.name == "adamw") if config.weight_decay is None else config.weight_decay
        self.state = {
            p: {"step": p.new_zeros((), dtype=torch.float32)}
            | {name: torch.zeros_like(p) for name in _MOMENTS[self.name]}
            for p in parameters
        }

    @staticmethod
    def suits(optimiser: object, optimiser_kwargs: object) -> bool:
        return isinstance(optimiser, str) and optimiser in _MOMENTS and not optimiser_kwargs

    def apply(self, parameters: list[Tensor], lr: float, divisor: Tensor, bad: Tensor | None) -> None:
        gradients = gradients_of(parameters)
        steps, *moments = (list(each) for each in zip(*(self.state[p].values() for p in parameters), strict=True))
        settings: dict[str, Any] = {"lr": lr, "eps": self.config.optimiser_eps, "weight_decay": self.weight_decay}
        if self.name == "rmsprop" or divisor.is_mps:  # these kernels can neither scale nor skip
            scale_gradients(parameters, divisor, bad)
        else:
            settings |= {"grad_scale": divisor, "found_inf": None if bad is None else bad.float()}
        if self.name == "rmsprop":
            settings |= {"alpha": self.betas[1], "momentum": 0, "centered": False}
            rmsprop(parameters, gradients, moments[0], [], [], steps, **settings)
        else:
            settings |= {"beta1": self.betas[0], "beta2": self.betas[1], "decoupled_weight_decay": self.name == "adamw"}
            settings |= {"fused": True, "amsgrad": False, "maximize": False}
            adam(parameters, gradients, moments[0], moments[1], [], steps, **settings)

    def state_dict(self) -> RuleState:
        return dict(enumerate(self.state.values()))

    def load_state_dict(self, saved: RuleState) -> None:
        for index, state in enumerate(self.state.values()):
            for name, tensor in state.items() if index in saved else ():
                tensor.copy_(saved[index][name])


class FunctionalOptimiser(Optimiser):
    """Has a `FunctionalRule` wherever there is one for its options."""

    @cached_property
    def rule(self) -> Rule:
        suits = FunctionalRule.suits(self.config.optimiser, self.config.optimiser_kwargs)
        return (FunctionalRule if suits else TorchRule)(self.parameters, self.config)
