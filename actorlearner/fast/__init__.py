"""Every fast path. They are applied from outside to plain modules, and --no-fast leaves them all out."""

import numpy as np

from actorlearner.acting import Acting
from actorlearner.algorithms.base import Algorithm
from actorlearner.algorithms.parts import Parts
from actorlearner.config.schema import ComputeConfig
from actorlearner.errors import UsageError
from actorlearner.fast import modules
from actorlearner.fast.acting import NumpyActing, NumpySampling
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.optimiser import FunctionalRule
from actorlearner.policy.acting import TorchActing
from actorlearner.policy.heads import HEADS
from actorlearner.policy.policy import Policy


def accelerate(algorithm: Algorithm, config: ComputeConfig) -> None:
    """Speeds up a learner's optimisers and networks.

    The networks of a user's algorithm stay plain, since fast ones cannot be hooked or differentiated twice.
    """
    if not config.fast:
        return
    policy, parts = algorithm.policy, Parts(algorithm)
    for optimiser in filter(FunctionalRule.suits, parts.optimisers.values()):
        optimiser.rule = FunctionalRule(optimiser.parameters, optimiser.config)
    graphs = config.cuda_graphs and policy.device.type == "cuda"
    if config.compile:
        policy.network.compile()
    elif algorithm.is_built_in():
        modules.accelerate_policy(policy, Graphed(policy.network) if graphs else None)
        for module in parts.modules.values():
            modules.accelerate_layers(module, policy)
    elif graphs:
        raise UsageError(f"--cuda-graphs needs a built-in algorithm, and {type(algorithm).__name__} is yours. Drop it.")


def accelerate_actor(policy: Policy, config: ComputeConfig) -> None:
    """Speeds up an actor's own copy of the policy."""
    if config.fast:
        modules.accelerate_policy(policy)


def acting_for(policy: Policy, config: ComputeConfig, positions: np.ndarray, seed: int, deterministic: bool) -> Acting:
    """Returns the fastest way to act that suits the policy."""
    kind = TorchActing
    if config.fast and type(policy.head) in HEADS.values():
        kind = NumpyActing if policy.device.type == "cpu" and modules.is_plain_mlp(policy) else NumpySampling
    return kind(policy, positions, seed, deterministic)
