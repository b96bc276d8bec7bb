"""Decides what `--device auto` stands for: the device on which this run should be fastest."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from actorlearner import fast
from actorlearner.config.schema import Config
from actorlearner.data.spaces import Spaces
from actorlearner.envs.backends import maker_for
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.encoders import CNN
from actorlearner.policy.network import Branch
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware

# A gradient step in torch spends about 2 ms on calls alone, on any device. In that time, the kernels take one core
# through a minibatch whose forward pass has so many products.
_PRODUCTS_OF_A_CORE = 2e7
_MOST_CORES = 4  # that a small minibatch keeps busy


class Choice(NamedTuple):
    name: str
    reason: str = ""  # for the user, where there was a choice
    is_fallback: bool = False


def choose(config: Config, policy_spaces: Mapping[str, Spaces], turn: int = 0) -> Choice:
    """Returns the learner's device. A GPU that is not needed is never started."""
    if config.compute.device != "auto":
        return Choice(config.compute.device)
    if not (card := hardware.card()):
        return Choice("cpu", "torch sees no GPU")
    if not (reason := _reason_for_a_card(config, policy_spaces)):
        return Choice("cpu", f"a network this small should learn faster in the native kernels than on {card}")
    if cause := hardware.fault_of(card, turn):
        reason = f"torch sees {card}, but cannot use it ({cause}). Install a build that supports this GPU"
        return Choice("cpu", reason, is_fallback=True)
    return Choice(card, reason)


def _reason_for_a_card(config: Config, policy_spaces: Mapping[str, Spaces]) -> str | None:
    actor = config.actor
    if config.env.env_backend == "tensor" or (not actor.actors and maker_for(config.env).takes("device", False)):
        return "the env can run there too"
    if config.compute.cuda_graphs:
        return "--cuda-graphs is set"
    if config.policy.frozen_encoder is not None or not fast.has_native_network(config.options()):
        return "the network would run in torch either way"
    steps = actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts
    products = 0.0
    for spaces in policy_spaces.values():
        with torch.random.fork_rng(devices=[]):
            policy = Policy(Blueprint(replace(config.policy, orthogonal_init=False), spaces))
        if any(leaf.is_screen for leaf in policy.leaves):
            return "the network reads screens"
        products += _products(policy) * (config.algorithm.minibatch_size or steps * spaces.seats)
    cores = min(max(1, hardware.cpus() // config.cluster.learners), _MOST_CORES)
    return "the network and its minibatches are large" if products > _PRODUCTS_OF_A_CORE * cores else None


def _products(policy: Policy) -> float:
    """Estimates the multiplications for one observation. A weight serves once, or once for each pixel or entity."""
    shapes = {spec.leaf.key: spec.shape for spec in policy.specs}
    total = float(_weights(policy.network))
    for branch in (each for each in policy.network.modules() if isinstance(each, Branch)):
        shape = shapes[branch.keys[0]]
        if isinstance(branch.encoder, CNN):
            total += _weights(branch.encoder.convolutions) * shape[0] * shape[1]
        elif branch.context is not None:
            total += _weights(branch.encoder) * shape[0] / 4  # most slots are empty, and some weights serve once
    return total


def _weights(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
