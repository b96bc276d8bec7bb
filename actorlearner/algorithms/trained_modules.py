"""Finds the modules and optimisers that an algorithm holds as attributes, and looks after them."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from actorlearner.algorithms.base import Algorithm, move
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
Kind = TypeVar("Kind")
Trained = nn.Module | Tensor | Optimiser | torch.optim.Optimizer


class TrainedModules:
    """Holds an algorithm's present modules, parameters and optimisers by name, also those in lists and dicts."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        of_policy = {id(each) for each in (*algorithm.policy.modules(), *algorithm.policy.parameters())}
        self._all = {name: held for name, held in _attributes(vars(algorithm)) if id(held) not in of_policy}
        self.modules = self._of(nn.Module)
        self.optimisers = self._of(Optimiser)
        self._torch_optimisers = self._of(torch.optim.Optimizer)

    def _of(self, kind: type[Kind]) -> dict[str, Kind]:
        return {name: held for name, held in self._all.items() if isinstance(held, kind)}

    def adopt(self) -> None:
        """Moves them, gives them rank 0's weights, and has the main optimiser train what no other does."""
        main = self._algorithm.optimiser
        for name, held in (self.modules | self._of(Tensor)).items():
            if isinstance(held, nn.Module) and any(map(nn.parameter.is_lazy, held.parameters())):
                raise UsageError(f"self.{name} has lazy layers. Give them their sizes, or run it once in __init__.")
            move(held, self._algorithm.policy.device)
        if not self._algorithm.policy.epsilon.is_meta:
            self._freeze_copies()
        main.group.broadcast_in_place([*self._parameters(), *(b for m in self.modules.values() for b in m.buffers())])
        others = {p for each in self.optimisers.values() if each is not main for p in each.parameters}
        main.set_parameters([p for p in main.parameters if p not in others] + self._untrained())
        for each in self.optimisers.values():  # one of torch's may count on the gradients that ours leave
            each.only_own_gradients = len(self.optimisers) > 1 and not self._torch_optimisers
        for optimiser in self._torch_optimisers.values() if main.group.size > 1 else ():
            optimiser.register_step_pre_hook(self._average_gradients)

    def _freeze_copies(self) -> None:
        """Takes an exact copy of the policy or its network for a target network, and freezes it."""
        policy = self._algorithm.policy
        untrained = set(self._untrained())
        for name, module in self.modules.items():
            own = list(module.parameters())
            for theirs in (list(policy.parameters()), list(policy.network.parameters())):
                if len(own) == len(theirs) and untrained.issuperset(own) and all(map(torch.equal, own, theirs)):
                    log.info(f"self.{name} is a copy of the policy's network, so it is frozen. See add_optimiser.")
                    module.requires_grad_(False)
                    break

    def warn_of_untrained(self) -> None:
        """Warns of modules that were made after the constructor, too late for the optimiser."""
        if late := self._untrained():
            names = [name for name, module in self.modules.items() if set(late) & set(module.parameters())]
            names += [name for name, tensor in self._of(Tensor).items() if tensor in set(late)]
            log.warning(f"self.{', self.'.join(names)} was made after __init__, so it is not trained. Make it there.")

    def _parameters(self) -> list[Tensor]:
        inside = [parameter for module in self.modules.values() for parameter in module.parameters()]
        return list(dict.fromkeys([*inside, *self._of(Tensor).values()]))

    def _untrained(self) -> list[Tensor]:
        trained = {p for optimiser in self.optimisers.values() for p in optimiser.parameters}
        trained |= {p for optimiser in self._torch_optimisers.values() for p in _parameters_of(optimiser)}
        return [p for p in self._parameters() if p.requires_grad and p not in trained]

    def _average_gradients(self, optimiser: torch.optim.Optimizer, *arguments: object) -> None:
        """Averages over the ranks. A rank whose loss has not reached a parameter gives zeros for it."""
        group = self._algorithm.optimiser.group
        parameters = _parameters_of(optimiser)
        reached = group.gather([p.grad is not None for p in parameters])
        gradients = []
        for parameter, *by_rank in zip(parameters, *reached, strict=True):
            if any(by_rank):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients.append(parameter.grad.div_(group.size))
        if gradients:
            group.all_reduce_in_place(gradients)

    def state_dict(self) -> dict[str, object]:
        return {name: x.detach() if isinstance(x, Tensor) else x.state_dict() for name, x in self._all.items()}

    def take_over(self, state: Mapping[str, object]) -> None:
        """Loads those modules and tensors of an earlier run that fit."""
        own = self.state_dict()
        for name in state.keys() & own.keys():
            if _shapes(state[name]) == _shapes(own[name]):
                self.load_state_dict({name: state[name]})
            else:
                log.warning(f"the warm start's {name} has another shape, so self.{name} starts anew")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Leaves a module as it is if the checkpoint lacks it."""
        for name in state.keys() - self._all.keys():
            log.warning(f"the checkpoint has self.{name}, which __init__ does not make. It is left out.")
        for name in state.keys() & self._all.keys():
            held = self._all[name]
            try:
                held.data.copy_(state[name]) if isinstance(held, Tensor) else held.load_state_dict(state[name])
            except (RuntimeError, ValueError) as error:
                detail = " ".join(str(error).split())[:300]
                raise UsageError(f"the checkpoint's {name} does not fit; use the same code. {detail}") from None


def _attributes(named: Mapping[str, object], depth: int = 3) -> Iterator[tuple[str, Trained]]:
    for name, value in named.items():
        if isinstance(value, Trained) and (type(value) is not Tensor or (value.is_leaf and value.requires_grad)):
            yield name, value
        elif depth and isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _attributes({f"{name}[{key!r}]": item for key, item in items}, depth - 1)


def _shapes(state: object) -> object:
    if isinstance(state, Mapping):
        return {key: _shapes(each) for key, each in state.items()}
    return getattr(state, "shape", None)


def _parameters_of(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]
