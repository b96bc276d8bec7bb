"""Describes an optimiser to the native kernels, which then work on its rule's own state."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from actorlearner.algorithms.group import Group
from actorlearner.algorithms.optimiser import Optimiser, gradients_of
from actorlearner.config.schema import OptimiserConfig
from actorlearner.fast.native import binding
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, AllReduce, Kernels, Struct, array_at
from actorlearner.fast.native_network import as_stored, view
from actorlearner.fast.optimiser import FunctionalOptimiser, FunctionalRule

log = logging.getLogger(__name__)
ONLY_KNOWN_RULES = "the kernels have only adam, adamw and rmsprop, without --optimiser-kwargs"
# Beyond this many weights, torch's fused step is bound by memory as ours is, and needs no copy of the gradient.
_MOST_COPIED = 2**19


def loaded_kernels() -> Kernels:
    """Returns the kernels, for a caller that knows them to be built."""
    kernels = binding.load()
    assert not isinstance(kernels, str), kernels
    return kernels


def optimiser_obstacle(optimiser: Optimiser) -> str | None:
    """Returns why the kernels cannot take the optimiser's steps, if they cannot."""
    if not isinstance(optimiser.rule, FunctionalRule):
        return ONLY_KNOWN_RULES
    if optimiser.scales_loss:
        return "the precision is fp16"
    if not all(p.is_cpu and p.dtype == torch.float32 and as_stored(p, p).is_contiguous() for p in optimiser.parameters):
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


class OptimiserStructs:
    """Holds what stays the same from one of an optimiser's steps to the next."""

    def __init__(self, optimiser: Optimiser) -> None:
        assert isinstance(optimiser.rule, FunctionalRule)
        self._optimiser = optimiser
        self._rule = optimiser.rule
        starts = list(accumulate((parameter.numel() for parameter in optimiser.parameters), initial=0))
        self.size = starts.pop()
        self.offsets = dict(zip(optimiser.parameters, starts, strict=True))
        self._parameters = [_parameter_struct(p, optimiser.rule.state[p]) for p in optimiser.parameters]

    def struct(self, all_reduce: object) -> Struct:
        """Describes it with its present learning rate."""
        optimiser = self._optimiser
        rule = self._rule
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
    flat = {name: view(as_stored(tensor, parameter).view(-1)) for name, tensor in state.items() if name != "step"}
    return STRUCTS["Parameter"](
        size=parameter.numel(),
        values=view(as_stored(parameter, parameter).view(-1)),
        first=flat.get("exp_avg"),
        second=flat["exp_avg_sq" if "exp_avg" in flat else "square_avg"],
        step=view(state["step"].view(1)),
    )


class NativeOptimiser(FunctionalOptimiser):
    """Clips and applies the gradients that autograd has left in one call of the kernels, where they can."""

    # What `_call` was made for.
    _places: object = None
    _settings: object = None

    def apply(self, reached: list[Tensor]) -> Tensor:
        is_native = len(reached) == len(self.parameters) and self._steps_natively
        return self.apply_natively() if is_native else super().apply(reached)

    @cached_property
    def _steps_natively(self) -> bool:
        if optimiser_obstacle(self) or sum(parameter.numel() for parameter in self.parameters) > _MOST_COPIED:
            return False
        if not (agrees := _steps_agree(self.config)):
            log.info("the optimiser's steps run in torch, since its Python has been changed and the kernels differ")
        return agrees

    def apply_natively(self) -> Tensor:
        if (places := (self.rule, [parameter.data_ptr() for parameter in self.parameters])) != self._places:
            self._places = places
            self._settings = None
            self._structs = OptimiserStructs(self)
            self._gradient = torch.empty(self._structs.size)
            self._norm = np.zeros(1)
        if (self.lr, self.config) != self._settings:
            self._settings = self.lr, self.config
            described = self._structs.struct(AllReduce())
            self._call = STRUCTS["OptimiserStep"](optimiser=described, gradient=view(self._gradient), norm=self._norm)
        gradients = map(as_stored, gradients_of(self.parameters), self.parameters)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        loaded_kernels().run(self._call)
        self.count_steps(self._norm)
        return torch.from_numpy(self._norm.astype(np.float32).reshape(()))


def _steps_agree(config: OptimiserConfig) -> bool:
    """Says whether the kernels and the Python move made-up weights alike, with gradients below and above the clip."""
    config = replace(config, lr=0.1)
    ours, theirs = ([torch.linspace(-1, 2, size).requires_grad_() for size in (3, 5)] for _ in range(2))
    python = FunctionalOptimiser(ours, config, Group())
    native = NativeOptimiser(theirs, config, Group())
    for size in (0.01, -0.1, 10.0):
        for parameter in (*ours, *theirs):
            parameter.grad = torch.linspace(1, -2, len(parameter)) * size * (config.max_grad_norm or 1)
        with torch.no_grad():
            python.apply(ours)
            native.apply_natively()
    return torch.allclose(torch.cat(ours), torch.cat(theirs), atol=1e-5)
