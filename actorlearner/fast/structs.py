"""Says whether the native kernels can run a policy as it now stands, and describes its head to them."""

from collections.abc import Iterable

import numpy as np
from torch import nn
from torch.nn.modules import module as torch_module

from actorlearner.fast.native.binding import STRUCTS, Struct
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.fast.native_network import Offsets, Unsupported, network_struct, view
from actorlearner.policy.heads import LOG_STD_RANGE, EpsilonGreedy, Head, JointEpsilonGreedy
from actorlearner.policy.normalisers import Input
from actorlearner.policy.policy import Policy

_HEADS = (Head, EpsilonGreedy, JointEpsilonGreedy)  # that `head_struct` describes


def head_obstacle(policy: Policy, heads: tuple[type, ...] = _HEADS) -> str | None:
    """Returns why the kernels cannot score the policy's actions, if they cannot."""
    if policy.head.picks:
        return "parts of the action depend on a pick"
    return None if type(policy.head) in heads else f"the kernels lack the head {type(policy.head).__name__}"


def towers_obstacle(policy: Policy, network: nn.Module) -> str | None:
    """Returns why the kernels cannot run a network on the policy's inputs, if they cannot."""
    if policy.device.type != "cpu":
        return f"the network is on {policy.device.type}"
    try:
        network_struct(network, NativeInputs(policy))
    except Unsupported as reason:
        return str(reason)
    return "the policy has hooks" if any_hooks([*network.modules(), *policy.inputs]) else None


def network_obstacle(policy: Policy, heads: tuple[type, ...] = _HEADS) -> str | None:
    """Returns why the kernels cannot run all of the policy, if they cannot."""
    if obstacle := towers_obstacle(policy, policy.network):
        return obstacle
    return "the policy has hooks" if any_hooks(policy.modules()) else head_obstacle(policy, heads)


def has_hooks(module: nn.Module) -> bool:
    """Says whether calling the module does more than its class's `forward`. Torch has no public way to ask."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in vars(module)


def any_hooks(modules: Iterable[nn.Module]) -> bool:
    """Says whether any of them has hooks, of its own or among those that are registered for all modules."""
    forward = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    backward = torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    return bool(forward or backward) or any(map(has_hooks, modules))


def condition_of(*roots: nn.Module) -> object:
    """Returns a value that changes if a layer is replaced or hooked, a parameter is moved or frozen, or an input wakes.

    It keeps no root alive. Each pass asks for it, and torch's public ways to walk modules are several times slower.
    """
    modules = list(roots)
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
    parameters = [p for module in modules for p in module._parameters.values() if p is not None]
    # Another kind of tensor stands in for a parameter under torch.func, and may have no memory.
    places = [(id(p), p.data_ptr(), p.requires_grad) if type(p) is nn.Parameter else None for p in parameters]
    silent = [module.is_silent for module in modules if isinstance(module, Input)]
    return modules[len(roots) :], places, any_hooks(modules), silent


class Watch:
    """Notices what would outdate a description of some modules."""

    def __init__(self, *watched: nn.Module) -> None:
        self._watched = watched
        self._seen: object = None

    def changed(self) -> bool:
        """Says whether anything has changed since the last call. The first call says so too."""
        before = self._seen
        self._seen = condition_of(*self._watched)
        return self._seen != before


def head_struct(head: Head, offsets: Offsets | None = None) -> Struct:
    """Describes a head."""
    actions = head.actions
    return STRUCTS["Head"](
        choices=len(actions.sizes),
        logits=actions.logits,
        means=actions.continuous,
        sizes=np.array(actions.sizes, np.int64),
        log_std=np.zeros(0, np.float32) if head.log_std is None else view(head.log_std),
        log_std_at=offsets[head.log_std] if offsets and head.log_std is not None else 0,
        log_std_min=LOG_STD_RANGE[0],
        log_std_max=LOG_STD_RANGE[1],
    )
