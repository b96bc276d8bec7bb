"""Holds every fast path, and decides which of them a run takes. --no-fast leaves them all out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from inspect import isfunction
from typing import Any

from torch import Tensor

from actorlearner.algorithms.base import Algorithm, Metrics, own_methods
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.config.schema import ComputeConfig, Config
from actorlearner.errors import UsageError
from actorlearner.fast import modules, trial
from actorlearner.fast.actor_critic import NativeIMPALA, NativeMinibatchLoss, NativePPO
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.native import binding
from actorlearner.fast.native_optimiser import ONLY_KNOWN_RULES, NativeOptimiser, loaded_kernels
from actorlearner.fast.optimiser import FunctionalOptimiser, FunctionalRule
from actorlearner.fast.q_learning import NativeQLearning
from actorlearner.fast.soft_actor_critic import NativeSoftActorCritic
from actorlearner.fast.updates import NO_REPLAYED_CORE, NativeReplayUpdate, NativeUpdate, WholeUpdate
from actorlearner.policy.heads import HEADS
from actorlearner.policy.policy import Policy

# An algorithm gets the first of these that mirrors it, meets no obstacle, and agrees with its Python in a trial.
NATIVE_UPDATES = (NativeIMPALA, NativePPO, NativeMinibatchLoss, NativeQLearning, NativeSoftActorCritic)
_NATIVE_ENCODERS = ("auto", "mlp", "grid")


@dataclass(frozen=True)
class UpdatePath:
    """Says how a learner's updates run."""

    update: Callable[[Any, float], Metrics]  # the algorithm's own, or what stands in for it
    description: str  # a sentence for the user, with the reason
    is_all_native: bool = False  # whether it leaves nothing for torch's threads to do


def optimiser_for(parameters: list[Tensor], config: Config, group: Group) -> Optimiser:
    """Returns a learner's main optimiser. All ranks call it together."""
    kind = Optimiser
    if config.compute.fast:
        kind = FunctionalOptimiser if _on_any_rank(_missing_kernels(), group) else NativeOptimiser
    return kind(parameters, config.optimiser, group, config.compute.precision == "fp16")


def accelerate(algorithm: Algorithm, config: Config, precision: str) -> UpdatePath:
    """Speeds up a learner's networks, and decides how its updates run. All ranks call it together."""
    if not config.compute.fast:
        return UpdatePath(algorithm.update, "updates run in plain torch, because of --no-fast")
    path = _update_path(algorithm, config.options() | {"precision": precision}, config.compute.threads)
    _accelerate_networks(algorithm, config.compute)
    policy = algorithm.policy
    if path.is_all_native or precision != "fp32" or not isinstance(policy.forward_pass, modules.FastPass):
        return path
    if not policy.forward_pass.native_towers(policy, policy.network):
        return path
    return replace(path, description=f"{path.description}; the network's passes run in the native kernels")


def has_native_network(options: Mapping[str, Any]) -> bool:
    """Says whether a run on a CPU, and without screens, should expect the kernels to run its network."""
    return options["fast"] and not _planned_network_obstacle(options) and not _missing_kernels()


def is_for_the_kernels(algorithm: type[Algorithm], options: Mapping[str, Any]) -> bool:
    """Says whether a run should expect whole native updates, by as much of the decision as needs no policy yet."""
    whole = [native for native in _mirrors_of(algorithm) if issubclass(native, WholeUpdate)]
    suits = any(not _planned_obstacle(native, algorithm, options) for native in whole)
    return options["fast"] and suits and not _missing_kernels()


def _update_path(algorithm: Algorithm, options: Mapping[str, object], threads: int) -> UpdatePath:
    group = algorithm.optimiser.group
    if missing := _on_any_rank(_missing_kernels(), group):
        advice = "Install gcc or clang, and install again"
        return UpdatePath(algorithm.update, f"updates run in plain torch, which is slower: {missing}. {advice}")
    reasons = []
    for native in _mirrors_of(type(algorithm)):
        obstacle = _planned_obstacle(native, type(algorithm), options) or native.obstacle(algorithm)
        if replaced := [name for name in vars(algorithm) if isfunction(getattr(native.mirrors, name, None))]:
            obstacle = f"{type(algorithm).__name__} sets its own {replaced[0]}"
        if obstacle := _on_any_rank(obstacle or trial.disagreement(native, algorithm), group):
            reasons.append(obstacle)
        elif issubclass(native, WholeUpdate):
            description = f"updates run in the native kernels ({loaded_kernels().instruction_set})"
            return UpdatePath(native(algorithm, threads), description, is_all_native=True)
        else:
            description = f"the loss runs in the native kernels, and the rest of an update in torch, since {reasons[0]}"
            return UpdatePath(native(algorithm, threads), description)
    reason = " and ".join(dict.fromkeys(reasons)) or f"the kernels lack the loss of {type(algorithm).__name__}"
    return UpdatePath(algorithm.update, f"updates run in torch, since {reason}")


def _planned_obstacle(native: type[NativeUpdate], kind: type[Algorithm], options: Mapping[str, Any]) -> str | None:
    """Returns what rules a native update out, of all that an algorithm's class and a run's options show."""
    if own := own_methods(kind, native.mirrors) - native.python_methods:
        return f"{kind.__name__} has its own {', '.join(sorted(own))}"
    if not issubclass(native, WholeUpdate):
        return None
    obstacles = {
        NO_REPLAYED_CORE: options["core"] != "none" and issubclass(native, NativeReplayUpdate),
        "the kernels lack this --distribution": options["distribution"] not in list(HEADS),
        ONLY_KNOWN_RULES: not FunctionalRule.suits(options["optimiser"], options["optimiser_kwargs"]),
    }
    return _planned_network_obstacle(options) or next((reason for reason, holds in obstacles.items() if holds), None)


def _planned_network_obstacle(options: Mapping[str, Any]) -> str | None:
    lacking = [each for each in (options["encoder"], *options["encoders"].values()) if each not in _NATIVE_ENCODERS]
    obstacles = {
        "--compile is set": options["compile"],
        "the network is your own": options["policy"],
        "the kernels lack an encoder of the network": lacking,
        "the precision is not fp32": options["precision"] not in ("fp32", "auto"),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _mirrors_of(kind: type[Algorithm]) -> list[type[NativeUpdate]]:
    return [native for native in NATIVE_UPDATES if issubclass(kind, native.mirrors)]


def _missing_kernels() -> str | None:
    return kernels if isinstance(kernels := binding.load(), str) else None


def _on_any_rank(obstacle: str | None, group: Group) -> str | None:
    """The paths sum different things over the ranks, so all ranks must take the same one."""
    return next(filter(None, group.gather(obstacle)), None)


def _accelerate_networks(algorithm: Algorithm, config: ComputeConfig) -> None:
    """Refuses graphs for an update of the user's, since a replay runs no hook, and overwrites the one before."""
    policy = algorithm.policy
    kind = type(algorithm)
    if config.compile:
        policy.network.compile()
    elif not (config.cuda_graphs and policy.device.type == "cuda"):
        modules.accelerate_policy(policy)
    elif any(own_methods(kind, native.mirrors) <= {"rewards"} for native in _mirrors_of(kind)):
        modules.accelerate_policy(policy, Graphed(policy.network))
    else:
        raise UsageError(f"--cuda-graphs needs a built-in update, and {kind.__name__} has its own. Drop it.")


def accelerate_actor(policy: Policy, config: ComputeConfig) -> None:
    """Speeds up an actor's own copy of the policy."""
    if config.fast:
        modules.accelerate_policy(policy)
