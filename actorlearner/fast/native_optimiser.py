"""Describes an optimiser to the native kernels, which then work on its rule's own state."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, AllReduce, Kernels, Struct, array_at
from actorlearner.fast.optimiser import FunctionalRule
from actorlearner.fast.structs import view
from actorlearner.group import Group

# Beyond this many weights, torch's fused step is bound by memory as ours is, and needs no copy of the gradient.
_MOST_COPIED = 2**19


def optimiser_obstacle(optimiser: Optimiser) -> str | None:
    """Returns why the kernels cannot take the optimiser's steps, if they cannot."""
    if not isinstance(optimiser.rule, FunctionalRule):
        return "the kernels have only adam, adamw and rmsprop, without --optimiser-kwargs"
    if optimiser.scales_loss:
        return "the precision is fp16"
    if not all(p.is_cpu and p.dtype == torch.float32 and p.is_contiguous() for p in optimiser.parameters):
        return "a parameter is not contiguous fp32 on the CPU"
    return None


class RankSums:
    """Lets the kernels sum over the ranks. ctypes would swallow an error in that, so it is kept and raised later."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._error: BaseException | None = None
        self.function = AllReduce(self._sum) if group.size > 1 else AllReduce()

    def _sum(self, address: int, count: int, doubles: bool) -> bool:
        try:
            self._group.all_reduce_in_place([torch.from_numpy(array_at(address, count, doubles))])
        except BaseException as error:
            self._error = error
        return self._error is None

    @contextmanager
    def raising(self) -> Iterator[None]:
        try:
            yield
        except InterruptedError:
            error, self._error = self._error, None
            raise error or InterruptedError from None


class NativeOptimiser:
    """Holds what stays the same from one of an optimiser's steps to the next."""

    def __init__(self, optimiser: Optimiser) -> None:
        self._optimiser = optimiser
        starts = list(accumulate((parameter.numel() for parameter in optimiser.parameters), initial=0))
        self.size = starts.pop()
        self.offsets = dict(zip(optimiser.parameters, starts, strict=True))
        self._parameters = [_parameter_struct(p, optimiser.rule.state[p]) for p in optimiser.parameters]

    def struct(self, all_reduce: Any) -> Struct:
        """Describes it with its present learning rate."""
        optimiser, rule = self._optimiser, self._optimiser.rule
        return STRUCTS["Optimiser"](
            count=len(self._parameters),
            size=self.size,
            parameters=self._parameters,
            rule=CONSTANTS[rule.name.upper()],
            lr=optimiser.lr,
            beta1=rule.betas[0],
            beta2=rule.betas[1],
            eps=optimiser.config.optimiser_eps,
            weight_decay=rule.weight_decay,
            max_norm=optimiser.config.max_grad_norm or math.inf,
            all_reduce=all_reduce,
        )


def _parameter_struct(parameter: Tensor, state: dict[str, Tensor]) -> Struct:
    flat = {name: view(tensor.view(-1)) for name, tensor in state.items()}
    return STRUCTS["Parameter"](
        size=parameter.numel(),
        values=view(parameter.view(-1)),
        first=flat.get("exp_avg"),
        second=flat["exp_avg_sq" if "exp_avg" in flat else "square_avg"],
        step=flat["step"],
    )


class NativeStep:
    """Stands in for `Optimiser.apply`: it clips and applies the gradients that autograd has left, in one call."""

    def __init__(self, kernels: Kernels, optimiser: Optimiser) -> None:
        self._kernels = kernels
        self._optimiser = optimiser
        self._gradient = torch.zeros(sum(parameter.numel() for parameter in optimiser.parameters))
        self._norm = np.zeros(1)
        self._settings: object = None

    @staticmethod
    def suits(optimiser: Optimiser) -> bool:
        return not optimiser_obstacle(optimiser) and 0 < sum(p.numel() for p in optimiser.parameters) <= _MOST_COPIED

    def __call__(self, reached: list[Any]) -> Tensor:
        optimiser = self._optimiser
        if len(reached) < len(optimiser.parameters):
            return Optimiser.apply(optimiser, reached)
        if (settings := (optimiser.lr, optimiser.config, [p.data_ptr() for p in reached])) != self._settings:
            self._settings = settings
            described = NativeOptimiser(optimiser).struct(AllReduce())
            self._call = STRUCTS["OptimiserStep"](optimiser=described, gradient=view(self._gradient), norm=self._norm)
        torch.cat([parameter.grad.reshape(-1) for parameter in reached], out=self._gradient)
        self._kernels.run(self._call)
        optimiser.count_steps(self._norm)
        return torch.from_numpy(self._norm.astype(np.float32).reshape(()))
