"""Tries the native towers beside the Python ones, so that an edit to an encoder or a core is never overruled."""

import logging
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from actorlearner.fast import made_up, structs
from actorlearner.fast.autograd import NativeTowers, Run, outputs_of
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Kernels
from actorlearner.policy.network import Network
from actorlearner.policy.policy import Policy

log = logging.getLogger(__name__)
_LENGTH = 3
_WIDTH = 4
_TOLERANCE = 1e-3
_TRIES = 3  # since a row may round to the other side of a ReLU's kink, which is rare


def tried_towers(kernels: Kernels, policy: Policy, network: nn.Module) -> NativeTowers | None:
    """Returns a network's native towers, if the kernels have them and they give what its Python gives."""
    if not isinstance(network, Network) or structs.towers_obstacle(policy, network):
        return None
    towers = NativeTowers(kernels, policy, network)
    # If the Python raises, the run meets that again, and shows where.
    with torch.no_grad(), torch.autocast("cpu", enabled=False), suppress(Exception):
        if any(_agree(towers, policy, network, np.random.default_rng(seed)) for seed in range(_TRIES)):
            return towers
    log.info("the network runs in torch, since its Python has been changed and the kernels differ")
    return None


def _agree(towers: NativeTowers, policy: Policy, network: Network, rng: np.random.Generator) -> bool:
    obs = {leaf.key: torch.from_numpy(made_up.observations(leaf, (_LENGTH * _WIDTH,), rng)) for leaf in policy.leaves}
    state = _noise((_WIDTH, network.state_size), rng)
    resets = torch.arange(_LENGTH)[:, None] == torch.arange(_WIDTH) if network.state_size else None
    trained = any(parameter.requires_grad for parameter in towers.parameters) and not torch.is_inference_mode_enabled()
    # The gradients are taken at copies, so that no hook on a parameter fires.
    copies = {name: p.detach().requires_grad_(trained) for name, p in network.named_parameters()}
    with torch.enable_grad():
        expected = functional_call(network, copies, (policy.normalised(obs), state, resets))
        d_values = _noise(expected[1].shape, rng)
        d_features = _noise(expected[3].shape, rng)
        loss = (expected[1] * d_values).sum() + (expected[3] * d_features).sum()
    run = Run(towers, policy, network, obs, resets)
    next_state, *features = run.forward(state, keeps_tape=trained)
    if not all(map(_is_near, (*outputs_of(policy, network, obs, features), next_state, features[0]), expected)):
        return False
    if towers.struct.pointer_count and not _points_alike(towers, policy, obs, state, network):
        return False
    if run.tape is None:
        return True
    of_towers = [copies[f"towers.{name}"] for name, _ in network.towers.named_parameters()]
    of_value = d_values[:, None] * network.output.weight[-1]
    found = run.backward(run.tape, None, [d_features, of_value] if features[1:] else [d_features + of_value])
    return all(map(_is_near, found[1:], torch.autograd.grad(loss, of_towers, allow_unused=True)))


def _points_alike(
    towers: NativeTowers, policy: Policy, obs: dict[str, Tensor], state: Tensor, network: Network
) -> bool:
    """Says whether the kernels' pointers, which only acting and whole updates use, give the Python's chances."""
    obs = {key: values[:_WIDTH] for key, values in obs.items()}
    actions = policy.head.actions
    drawn = {
        "discrete": np.zeros((_WIDTH, len(actions.sizes)), np.int64),
        "continuous": np.zeros((_WIDTH, actions.continuous), np.float32),
    }
    log_prob = np.zeros(_WIDTH, np.float32)
    sampler = STRUCTS["Sampler"](
        head=structs.head_struct(policy.head),
        slots=_WIDTH,
        mask=None,
        epsilon=None,
        random=np.zeros(1, np.uint64),
        log_prob=log_prob,
        **drawn,
    )
    given = {"obs": towers.inputs.rows(obs, (_WIDTH,)), "state": state.numpy().copy()}
    towers.kernels.run(STRUCTS["Act"](network=towers.struct, sampler=sampler, role=CONSTANTS["POLICY"], **given))
    outputs = network(policy.normalised(obs), state, None)[0]
    expected = policy.head.score(outputs, {name: torch.from_numpy(each) for name, each in drawn.items()}, None)[0]
    return _is_near(torch.from_numpy(log_prob), expected)


def _noise(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def _is_near(found: Tensor | None, expected: Tensor | None) -> bool:
    """Says so of NaN too, which is the fault of the weights."""
    if found is None or expected is None or found.shape != expected.shape:
        return False
    return not (found - expected).norm() > _TOLERANCE * expected.norm() + 1e-6
