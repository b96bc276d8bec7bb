"""Takes a gradient step: it sums over ranks, clips, and skips one that is not finite. No part waits for a GPU."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Protocol, TypedDict

import torch
from torch import Tensor

from actorlearner.algorithms.group import Group
from actorlearner.config import imports, keywords
from actorlearner.config.schema import OptimiserConfig
from actorlearner.errors import RunFailed, UsageError, suggestion

_FIRST_LOSS_SCALE = 2.0**14
_GROWTH_PERIOD = 2000
_TORCH_CLASSES = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__ if name[0].isupper()}


class Diverged(RunFailed):
    """Too many gradients in a row were not finite."""


def optimiser_class(reference: object) -> type[torch.optim.Optimizer]:
    """Finds the class that --optimiser names."""
    if imports.is_plain_name(reference):
        name = reference.lower().removeprefix("torch.optim.")
        if name not in _TORCH_CLASSES:
            hint = suggestion(name, _TORCH_CLASSES) or " Use a class of torch.optim, such as adamw, or an import path."
            raise UsageError(f"unknown optimiser {reference!r}.{hint}")
        reference = _TORCH_CLASSES[name]
    found = imports.load(reference, "optimiser")
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise UsageError(f"the optimiser {imports.name_of(reference)} must be a subclass of torch.optim.Optimizer.")
    if found in (torch.optim.LBFGS, torch.optim.SparseAdam, torch.optim.Optimizer):
        raise UsageError(f"--optimiser {found.__name__} cannot take one step from a dense gradient. Choose another.")
    return found


def default_options(options: Mapping[str, object]) -> dict[str, float]:
    """Returns the defaults that follow from --optimiser. An algorithm's own choice of --adam-beta2 is for Adam."""
    kind = optimiser_class(options["optimiser"])
    usual = () if kind in (torch.optim.Adam, torch.optim.AdamW) else _usual_betas(kind)
    return {"adam_beta2": usual[1]} if usual else {}


def notices(config: OptimiserConfig, usual: Mapping[str, object]) -> Iterator[str]:
    """Yields a warning if --adam-beta2 was changed from `usual`, and is not read."""
    if config.adam_beta2 != usual["adam_beta2"]:
        if not _usual_betas(optimiser_class(config.optimiser)):
            yield "--adam-beta2 will have no effect without an --optimiser that has `betas`, such as adam"
        elif "betas" in config.optimiser_kwargs:
            yield "--adam-beta2 will have no effect beside the `betas` of --optimiser-kwargs"


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def scale_gradients(parameters: list[Tensor], divisor: Tensor, bad: Tensor | None) -> None:
    """Divides the gradients in place, or zeroes them if `bad` is true."""
    for gradient in gradients_of(parameters):
        gradient.div_(divisor)
        if bad is not None:
            gradient.masked_fill_(bad, 0)


def _usual_betas(kind: type) -> tuple[float, ...]:
    """Returns the default `betas` of an optimiser, or of the parent to which it passes its keywords."""
    for named in map(imports.parameters, kind.__mro__):
        if "betas" in named or not any(each.kind is each.VAR_KEYWORD for each in named.values()):
            betas = getattr(named.get("betas"), "default", None)
            return tuple(betas) if isinstance(betas, tuple | list) and len(betas) > 1 else ()
    return ()


RuleState = dict[int, dict[str, Tensor]]  # such as Adam's moments, by the index of their parameter


class Rule(Protocol):
    """Turns gradients into changes of the weights, as Adam does."""

    def apply(self, parameters: list[Tensor], lr: float, divisor: Tensor, bad: Tensor | None) -> None:
        """Steps the parameters by their gradients over `divisor`, or by zeros if `bad` is true."""

    def state_dict(self) -> RuleState: ...

    def load_state_dict(self, saved: RuleState) -> None: ...


class OptimiserState(TypedDict):
    rule: RuleState
    counters: Tensor
    updates: int
    scaled: bool


class TorchRule:
    """Applies gradients with a class of `torch.optim`. Adam, AdamW and RMSprop come here only with --no-fast."""

    def __init__(self, parameters: list[Tensor], config: OptimiserConfig) -> None:
        kind = optimiser_class(config.optimiser)
        settings = {"lr": config.lr}
        extra = keywords.for_call(kind, keywords.usable(config.optimiser_kwargs, "optimiser_kwargs"))
        if isinstance(getattr(imports.parameters(kind).get("eps"), "default", None), float):
            settings["eps"] = config.optimiser_eps
        if config.weight_decay is not None:
            settings["weight_decay"] = config.weight_decay
        try:
            self.optimiser = kind(parameters, **settings | extra)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise UsageError(f"cannot make the optimiser {kind.__name__}: {error}. See --optimiser-kwargs.") from None
        usual = _usual_betas(kind)
        for group in self.optimiser.param_groups if usual and "betas" not in extra else ():
            if tuple(group.get("betas", ())) == usual:  # or else a subclass has chosen its own
                group["betas"] = (usual[0], config.adam_beta2, *usual[2:])

    def apply(self, parameters: list[Tensor], lr: float, divisor: Tensor, bad: Tensor | None) -> None:
        scale_gradients(parameters, divisor, bad)
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.step()

    def state_dict(self) -> RuleState:
        return self.optimiser.state_dict()["state"]

    def load_state_dict(self, saved: RuleState) -> None:
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": saved})


class Optimiser:
    """Wraps a rule, such as Adam, in what every gradient step of a run needs."""

    def __init__(
        self, parameters: Iterable[Tensor], config: OptimiserConfig, group: Group, scales_loss: bool = False
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.config = config
        self.group = group
        self.scales_loss = scales_loss
        self.lr = config.lr
        self.updates = 0
        self.only_own_gradients = False  # whether a backward pass may skip all other parameters
        if not self.parameters:
            raise UsageError("an optimiser was given nothing that requires gradients.")
        self._device = self.parameters[0].device
        # Steps skipped in all, skipped in a row now and at worst, and taken since the loss scale changed; that scale.
        self._counters = torch.tensor([0, 0, 0, 0, _FIRST_LOSS_SCALE if scales_loss else 1.0], device=self._device)
        self._last_was_bad = False

    @cached_property
    def rule(self) -> Rule:
        """Is made on first use, once the algorithm's modules have joined `parameters`."""
        return TorchRule(self.parameters, self.config)

    def set_parameters(self, parameters: list[Tensor]) -> None:
        """Has it train these instead, with a rule that starts anew."""
        self.parameters = parameters
        vars(self).pop("rule", None)

    def of_same_kind(self, parameters: list[Tensor], config: OptimiserConfig) -> "Optimiser":
        """Returns a further optimiser, which takes its steps as this one does."""
        return type(self)(parameters, config, self.group, self.scales_loss)

    def all_reduce_sum(self, local: Tensor) -> Tensor:
        """Returns the sum over all ranks, for statistics that must agree. Every rank calls this together."""
        return self.group.all_reduce_sum(local)

    def all_reduce_max(self, local: int) -> int:
        return max(self.group.gather(local))

    def schedule(self, progress: float) -> None:
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        self.lr = self.config.lr * factors[self.config.lr_schedule]

    def step(self, loss: Tensor) -> Tensor:
        """Steps on `loss`, this rank's term of a sum over ranks. Returns the gradient's norm before clipping."""
        for parameter in self.parameters:
            parameter.grad = None
        inputs = [p for p in self.parameters if p.requires_grad] if self.only_own_gradients else None
        (loss * self._counters[4] if self.scales_loss else loss).backward(inputs=inputs or None)
        with torch.no_grad():
            if self.group.size > 1:
                self._all_reduce_gradients()
            reached = [parameter for parameter in self.parameters if parameter.grad is not None]
            if not reached:
                raise UsageError("a loss depends on none of the parameters that its optimiser trains.")
            norm = self.apply(reached)
        self.updates += 1
        return norm

    def apply(self, reached: list[Tensor]) -> Tensor:
        """Clips these parameters' gradients and applies them if they are finite. Returns their norm."""
        scale = self._counters[4]
        limit = self.config.max_grad_norm
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients_of(reached)))) / scale
        divisor = scale * (norm / limit).clamp(min=1) if limit else scale.clone()
        if self._device.type == "cpu":
            if math.isfinite(size := norm.item()):
                self.rule.apply(reached, self.lr, divisor, None)
            self.count_steps([size])
        else:
            bad = ~norm.isfinite()
            self.rule.apply(reached, self.lr, divisor, bad)
            self._count(bad)
        return norm

    def count_steps(self, norms: Iterable[float]) -> None:
        """Counts the steps that were skipped, given each one's gradient norm. Raises if the run has diverged."""
        for finite in map(math.isfinite, norms):
            if self.scales_loss or self._last_was_bad or not finite:
                self._count(torch.tensor(not finite, device=self._device))
            self._last_was_bad = not finite
            if not finite:
                self.check()

    def _all_reduce_gradients(self) -> None:
        """Sums the gradients. A parameter that no rank's loss reached keeps none, so that it is not decayed."""
        reached = [parameter.grad is not None for parameter in self.parameters]
        counts = torch.ones(len(reached), device=self._device) if all(reached) else self._counters.new_tensor(reached)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        self.group.all_reduce_in_place([*gradients, counts])
        if not all(reached):
            for parameter, gradient, count in zip(self.parameters, gradients, counts.tolist(), strict=True):
                parameter.grad = gradient if count else None

    def _count(self, bad: Tensor) -> None:
        skipped, streak, worst, calm, scale = self._counters
        # While the loss scale can still fall, an overflow is how it finds its level.
        streak = (streak + (scale <= 1)) * bad
        if self.scales_loss:
            calm = (calm + 1) * ~bad
            scale = torch.where(bad, (scale / 2).clamp(min=1), scale * (1 + (calm >= _GROWTH_PERIOD)))
            calm = calm % _GROWTH_PERIOD
        self._counters = torch.stack([skipped + bad, streak, torch.maximum(worst, streak), calm, scale])

    def check(self) -> dict[str, float]:
        """Returns its figures, or raises if the run has diverged. On a GPU, only this finds that out."""
        skipped, _, worst, _, scale = self._counters.tolist()
        if worst >= self.config.max_bad_updates:
            raise Diverged(
                f"{worst:.0f} updates in a row had a gradient that was not finite. Lower --lr, scale the rewards, "
                "or use --precision fp32."
            )
        scaling = {"learner/loss_scale": scale} if self.scales_loss else {}
        return {"schedule/lr": self.lr, "learner/skipped_updates": skipped, **scaling}

    def state_dict(self) -> OptimiserState:
        rule = self.rule.state_dict() if self.parameters else {}
        return {"rule": rule, "counters": self._counters, "updates": self.updates, "scaled": self.scales_loss}

    def load_state_dict(self, state: OptimiserState) -> None:
        if self.parameters:
            self.rule.load_state_dict(
                {index: each for index, each in state["rule"].items() if index < len(self.parameters)}
            )
        kept = [0, 3, 4] if state["scaled"] == self.scales_loss else [0]
        self._counters[kept] = state["counters"].to(self._device)[kept]
        self.updates = state["updates"]
