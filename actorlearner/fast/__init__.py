"""Holds every fast path. They are applied from outside to plain modules, and --no-fast leaves them all out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from actorlearner.acting import Acting
from actorlearner.algorithms.base import Algorithm
from actorlearner.algorithms.declarations import ActorCriticLoss, QLoss, SoftActorCriticLoss
from actorlearner.algorithms.parts import Parts
from actorlearner.config.schema import ComputeConfig
from actorlearner.errors import UsageError
from actorlearner.fast import modules, squashed, structs
from actorlearner.fast.acting import NativeActing, NativeSampling
from actorlearner.fast.actor_critic import NativeActorCritic, NativeMinibatchLoss
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.native import binding
from actorlearner.fast.native_optimiser import NativeStep
from actorlearner.fast.optimiser import FunctionalRule
from actorlearner.fast.q_learning import NativeQLearning
from actorlearner.fast.soft_actor_critic import NativeSoftActorCritic
from actorlearner.fast.updates import NativeUpdate
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.policy import Policy

# The native update for each kind of loss that an algorithm may declare.
NATIVE_UPDATES: dict[type, type[NativeUpdate]] = {
    ActorCriticLoss: NativeActorCritic,
    QLoss: NativeQLearning,
    SoftActorCriticLoss: NativeSoftActorCritic,
}


def is_for_the_kernels(algorithm: type[Algorithm], options: Mapping[str, Any]) -> bool:
    """Says whether a run on flat observations and a CPU should expect native updates, before it has a policy."""
    own_network = options["encoder"] not in ("auto", "mlp") or options["encoders"] or options["policy"]
    plain = not options["fast"] or options["compile"] or algorithm.declared_loss is Algorithm.declared_loss
    return not (own_network or plain or options["core"] != "none" or isinstance(binding.load(), str))


def accelerate(algorithm: Algorithm, config: ComputeConfig) -> str:
    """Speeds up a learner, and returns a sentence that says which path its updates take. All ranks call it together."""
    if not config.fast:
        return "updates run in plain torch, because of --no-fast"
    for optimiser in filter(FunctionalRule.suits, Parts(algorithm).optimisers.values()):
        optimiser.rule = FunctionalRule(optimiser.parameters, optimiser.config)
    _accelerate_networks(algorithm, config)
    kernels: Any = binding.load()
    # The paths sum different things over the ranks, so all ranks must take the same one.
    for missing in filter(None, algorithm.optimiser.group.gather(kernels if isinstance(kernels, str) else "")):
        return f"updates run in plain torch, which is slower: {missing}. Install gcc or clang, and install again"
    return _use_kernels(kernels, algorithm, config)


def _accelerate_networks(algorithm: Algorithm, config: ComputeConfig) -> None:
    """Leaves the networks of a user's algorithm plain, since fast ones cannot be differentiated twice."""
    policy = algorithm.policy
    graphs = config.cuda_graphs and policy.device.type == "cuda"
    if config.compile:
        policy.network.compile()
    elif algorithm.is_built_in():
        modules.accelerate_policy(policy, Graphed(policy.network) if graphs else None)
        for module in Parts(algorithm).modules.values():
            modules.accelerate_layers(module, policy)
    elif graphs:
        raise UsageError(f"--cuda-graphs needs a built-in algorithm, and {type(algorithm).__name__} is yours. Drop it.")


def _use_kernels(kernels: binding.Kernels, algorithm: Any, config: ComputeConfig) -> str:
    optimiser: Any
    for optimiser in filter(NativeStep.suits, Parts(algorithm).optimisers.values()):
        optimiser.apply = NativeStep(kernels, optimiser)
    if not (kind := NATIVE_UPDATES.get(type(algorithm.declared_loss(0.0)))):
        return f"updates run in torch, since the kernels lack the loss of {type(algorithm).__name__}"
    obstacle = "--compile is set" if config.compile else kind.obstacle(algorithm)
    if not obstacle:
        setattr(algorithm, kind.replaces, kind(kernels, algorithm, config.threads))
        return f"updates run in the native kernels ({kernels.instruction_set})"
    if NativeMinibatchLoss.suits(algorithm):
        algorithm.update = NativeMinibatchLoss(kernels, algorithm)
        return f"the loss runs in the native kernels, and the network in torch, since {obstacle}"
    return f"updates run in torch, since {obstacle}"


def is_all_native(algorithm: Algorithm) -> bool:
    """Says whether an accelerated algorithm's updates leave nothing for torch's threads to do."""
    return any(isinstance(each, NativeUpdate) for each in vars(algorithm).values())


def accelerate_actor(policy: Policy, config: ComputeConfig) -> None:
    """Speeds up an actor's own copy of the policy."""
    if config.fast:
        modules.accelerate_policy(policy)


def acting_for(policy: Policy, config: ComputeConfig, positions: np.ndarray, seed: int, deterministic: bool) -> Acting:
    """Returns the fastest way to act that suits the policy."""
    if not config.fast or isinstance(kernels := binding.load(), str):
        return TorchActing(policy, positions, seed, deterministic)
    if not squashed.obstacle(policy):
        return squashed.NativeSquashedActing(kernels, policy, positions, seed, deterministic)
    if structs.head_obstacle(policy):
        return TorchActing(policy, positions, seed, deterministic)
    kind = NativeSampling if structs.network_obstacle(policy) else NativeActing
    return kind(kernels, policy, positions, seed, deterministic)
