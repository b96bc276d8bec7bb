"""One gradient step: backward, average over ranks, clip, skip if not finite, apply. No part waits for a GPU."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from actorlearner.config.schema import OptimiserConfig
from actorlearner.errors import RunFailed
from actorlearner.group import Group

_FIRST_LOSS_SCALE, _GROWTH_PERIOD = 2.0**14, 2000


class Diverged(RunFailed):
    """Too many gradients in a row were not finite."""


class Optimiser:
    """Calls torch's optimisers as functions: their classes import the compiler, which takes as long as torch does."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimiserConfig, group: Group, scale_loss: bool = False
    ) -> None:
        self.parameters: list[Tensor] = [parameter for parameter in parameters if parameter.requires_grad]
        self.config, self.lr, self.updates = config, config.lr, 0
        self._group, self._scale_loss = group, scale_loss
        self._device = self.parameters[0].device
        self._moments = {
            "first": [torch.zeros_like(p) for p in self.parameters if config.optimiser == "adam"],
            "second": [torch.zeros_like(p) for p in self.parameters],
            "steps": [torch.zeros((), device=self._device) for _ in self.parameters],
        }
        # Steps skipped in all, skipped in a row now and at worst, and taken since the loss scale changed; that scale.
        self._counters = torch.tensor([0, 0, 0, 0, _FIRST_LOSS_SCALE if scale_loss else 1.0], device=self._device)
        self._in_trouble = False

    def total(self, local: Tensor) -> Tensor:
        """The sum over all ranks, for statistics that must agree. Every rank calls this together."""
        return self._group.total_tensor(local)

    def most(self, local: int) -> int:
        return max(self._group.gather(local))

    def schedule(self, progress: float) -> None:
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        self.lr = self.config.lr * factors[self.config.lr_schedule]

    def step(self, loss: Tensor) -> Tensor:
        """`loss` is this rank's term of a sum over ranks. Returns the gradient's norm before clipping."""
        for parameter in self.parameters:
            parameter.grad = None
        scale = self._counters[4]
        (loss * scale if self._scale_loss else loss).backward()
        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
            self._group.total_in_place(gradients)
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) / scale
            limit = self.config.max_grad_norm
            divisor = scale * (norm / limit).clamp(min=1) if limit else scale.clone()
            if self._device.type in ("cpu", "mps"):
                finite = math.isfinite(norm.item())
                if finite:
                    self._apply(gradients, divisor, None)
                if self._scale_loss or self._in_trouble or not finite:
                    self._count(~norm.isfinite())
                self._in_trouble = not finite
            else:
                bad = ~norm.isfinite()
                self._apply(gradients, divisor, bad)
                self._count(bad)
        self.updates += 1
        if self._in_trouble:
            self.check()
        return norm

    def _apply(self, gradients: list[Tensor], divisor: Tensor, bad: Tensor | None) -> None:
        first, second, steps = self._moments.values()
        shared: dict[str, Any] = {
            "lr": self.lr,
            "eps": self.config.optimiser_eps,
            "weight_decay": 0.0,
            "maximize": False,
        }
        if self.config.optimiser == "adam":
            if self._device.type == "mps":  # whose kernel can neither scale nor skip
                torch._foreach_div_(gradients, divisor)
            else:
                shared |= {"grad_scale": divisor, "found_inf": None if bad is None else bad.float()}
            shared |= {"fused": True, "amsgrad": False, "beta1": 0.9, "beta2": 0.999}
            adam(self.parameters, gradients, first, second, [], steps, **shared)
            return
        for gradient in gradients:
            gradient.div_(divisor)
            if bad is not None:
                gradient.masked_fill_(bad, 0)
        rmsprop(self.parameters, gradients, second, [], [], steps, alpha=0.99, momentum=0.0, centered=False, **shared)

    def _count(self, bad: Tensor) -> None:
        skipped, streak, worst, calm, scale = self._counters
        # While the loss scale can still fall, an overflow is how it finds its level.
        streak = (streak + (scale <= 1)) * bad
        if self._scale_loss:
            calm = (calm + 1) * ~bad
            scale = torch.where(bad, (scale / 2).clamp(min=1), scale * (1 + (calm >= _GROWTH_PERIOD)))
            calm = calm % _GROWTH_PERIOD
        self._counters = torch.stack([skipped + bad, streak, torch.maximum(worst, streak), calm, scale])

    def check(self) -> dict[str, float]:
        """Its figures. On a GPU this is where a run that has diverged is found out."""
        skipped, _, worst, _, scale = self._counters.tolist()
        if worst >= self.config.max_bad_updates:
            raise Diverged(
                f"{worst:.0f} updates in a row had a gradient that was not finite. Lower --lr, scale the rewards, "
                "or use --precision fp32."
            )
        scaling = {"learner/loss_scale": scale} if self._scale_loss else {}
        return {"schedule/lr": self.lr, "learner/skipped_updates": skipped, **scaling}

    def state_dict(self) -> dict[str, Any]:
        return {**self._moments, "counters": self._counters, "updates": self.updates, "scaled": self._scale_loss}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tensors in self._moments.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)
        kept = [0, 3, 4] if state["scaled"] == self._scale_loss else [0]
        self._counters[kept] = state["counters"].to(self._device)[kept]
        self.updates = state["updates"]
