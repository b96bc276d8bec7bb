"""Defines what every algorithm declares, and what it may call."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from actorlearner.algorithms.feeds.base import Feed
from actorlearner.algorithms.feeds.queue import QueueFeed
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.task import Task, shared_defaults
from actorlearner.config import imports
from actorlearner.data.rollout import Rollout
from actorlearner.errors import UsageError
from actorlearner.policy.outputs import Outputs
from actorlearner.policy.policy import Policy

# Tensors stay on their device until a report reads them.
Metrics = dict[str, Tensor | float]


@dataclass(frozen=True)
class SharedOptions:
    """Names those options of every run that an algorithm's `config` has too."""

    gamma: float
    minibatch_size: int | None


class Algorithm(ABC):
    """Turns batches into gradient steps.

    Modules, parameters and optimisers that its constructor stores as attributes are moved to the learner's device,
    trained, shared by ranks, saved and resumed.
    """

    class Options(SharedOptions):
        """Declares options with `option`, in addition to those of its parents. `config` has their values."""

    feed: ClassVar[type[Feed]] = QueueFeed  # what `update` is given
    head: ClassVar[str | type[nn.Module] | None] = None  # the action distribution that it needs, if it needs one
    # Defaults over its parent's, or the name of the built-in algorithm whose defaults it takes.
    defaults: ClassVar[str | Mapping[str, object]] = {}
    # What `search` tries, beside what its parents declare: ranges or choices, as --vary takes them.
    worth_varying: ClassVar[Mapping[str, str]] = {"lr": "2e-4..5e-3"}

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        """Returns the defaults that it changes, of any options. These suit one gradient step for each batch."""
        # A Gaussian's mean has further to go than a logit, so it needs more, smaller batches.
        batch = task.batch((4, 32 if task.images else 16 if task.continuous else 64), (16, 16))
        flat = batch | {"separate_critic": task.continuous or task.largeness < 1}
        return shared_defaults(task, flat, continuous={"lr": 1e-3})

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        """Yields a sentence for each reason why it cannot run. `options` has every option as an attribute."""
        head = imports.short_name(options.distribution).removeprefix("joint_")
        if cls.head is not None and head != imports.short_name(cls.head):
            yield f"{cls.__name__} chooses its actions in its own way: drop --distribution."
        if head == "epsilon_greedy" and task.continuous:
            yield f"{cls.__name__} needs discrete actions, but the env takes continuous ones. Use --algo ppo."

    def __init__(self, policy: Policy, optimiser: Optimiser, config: Options) -> None:
        self.policy = policy
        self.optimiser = optimiser
        self.config = config
        self.generator = torch.Generator()  # on the CPU; the trainer seeds and saves it

    @abstractmethod
    def update(self, batch: Any, progress: float) -> Metrics:
        """Learns from what its feed gives, and returns figures to log. `progress` goes from 0 to 1 over the run."""

    def rewards(self, batch: Rollout) -> Tensor:
        """Returns the rewards to learn from, [T, B], given the env's own. They are then clipped and scaled as usual."""
        return batch.reward

    def extra_losses(self, batch: Any, outputs: Outputs) -> Mapping[str, Tensor]:
        """Returns scalars that the built-in updates add to the loss of each gradient step, and log by name."""
        return {}

    def gradient_step(
        self,
        terms: Mapping[str, Tensor],
        weights: Mapping[str, Tensor | float] | None = None,
        optimiser: Optimiser | None = None,
    ) -> Metrics:
        """Takes one step on the weighted sum of scalar terms, averaged over the ranks, and returns figures to log."""
        weighted = [scalar_loss(name, term) * (weights.get(name, 1) if weights else 1) for name, term in terms.items()]
        loss = sum(weighted[1:], weighted[0])
        optimiser = optimiser or self.optimiser
        ranks = optimiser.group.size
        norm = optimiser.step(loss / ranks if ranks > 1 else loss)
        logged = {**terms, "total": loss} if optimiser is self.optimiser else terms
        # A report adds up the ranks' losses.
        metrics: Metrics = {f"loss/{name}": (x / ranks if ranks > 1 else x).detach() for name, x in logged.items()}
        suffix = "" if optimiser is self.optimiser else f"_{next(iter(terms))}"
        return metrics | {f"learner/gradient_norm{suffix}": norm}

    def with_extra_losses(self, terms: dict[str, Tensor], batch: object, outputs: Outputs) -> dict[str, Tensor]:
        """Returns `terms` together with what `extra_losses` gives."""
        extra = self.extra_losses(batch, outputs)
        if taken := extra.keys() & {*terms, "total"}:
            raise UsageError(f"extra_losses returns {taken.pop()!r}, which names a built-in loss. Rename it.")
        return {**terms, **extra}

    def add_optimiser(self, *trained: nn.Module | Tensor, **options: Any) -> Optimiser:
        """Returns an optimiser that takes these over from the main one. `options` replace the run's, such as lr."""
        parameters: list[Tensor] = []
        for each in trained:
            move(each, self.policy.device)
            parameters += list(each.parameters()) if isinstance(each, nn.Module) else [each]
        return self.optimiser.of_same_kind(parameters, replace(self.optimiser.config, **options))

    def acting_parameters(self) -> list[Tensor]:
        """Returns those that are held still while a critic catches up with a policy that is good already."""
        critic = {p for tower in getattr(self.policy.network, "towers", [])[1:] for p in tower.parameters()}
        return [each for each in self.policy.parameters() if each not in critic]

    def speed_advice(self) -> str | None:
        """Names the setting to change when its updates are the bottleneck, if it has one."""
        return None

    def after_warm_start(self) -> None:  # noqa: B027
        """Is called once, after the constructor, if the policy comes from --warm-start or is a clone."""

    def after_update(self, rollout: Rollout, metrics: Metrics, progress: float) -> None:  # noqa: B027
        """Is called on every rank after each update, native or not, with the rollouts and what `update` returned."""

    def after_report(self) -> None:  # noqa: B027
        """Is called each time that a report has been gathered."""

    def state_dict(self) -> dict[str, object]:
        """Returns what it holds beside modules and optimisers: tensors and plain data."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes back what `state_dict` gave."""


def scalar_loss(name: str, term: object) -> Tensor:
    """Returns a term of a loss, or refuses one that is no scalar."""
    if not isinstance(term, Tensor) or term.ndim:
        raise UsageError(f"the loss {name!r} must be a tensor with one number in it. Take its mean().")
    return term


def own_methods(kind: type[Algorithm], parent: type) -> set[str]:
    """Names the methods of `parent` that `kind` defines anew. Class methods, which only give options, do not count."""
    defined = {name for each in kind.__mro__ if each not in parent.__mro__ for name in vars(each)}
    return {name for name in defined if inspect.isfunction(getattr(parent, name, None))}


def move(held: nn.Module | Tensor, device: torch.device) -> None:
    """Moves a module or a parameter in place, so that whoever holds it keeps it."""
    if isinstance(held, nn.Module):
        held.to(device)
    else:
        held.data = held.data.to(device)


def annealed(start: float, end: float | None, progress: float) -> float:
    """Goes linearly from `start` to `end`, or stays at `start` if there is no `end`."""
    return start if end is None else start + (end - start) * progress
