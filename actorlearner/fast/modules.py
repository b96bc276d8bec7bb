"""Runs a policy's networks faster than plain torch does, with the same outputs, hooks and derivatives."""

from collections.abc import Mapping
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from actorlearner.data.spaces.observations import Leaf
from actorlearner.fast.autograd import NativeTowers
from actorlearner.fast.changed_patches import ChangedPatchConv, Screens
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.native import binding
from actorlearner.fast.native_cnn import NativeCNN
from actorlearner.fast.native_network import is_wide
from actorlearner.fast.network_trial import tried_towers
from actorlearner.fast.structs import condition_of, has_hooks
from actorlearner.policy.encoders import CNN
from actorlearner.policy.network import Branch, Encodable, Network
from actorlearner.policy.outputs import Output
from actorlearner.policy.policy import Cache, ForwardPass, Policy


def accelerate_policy(policy: Policy, graphs: Graphed | None = None) -> None:
    """Gives a policy a faster pass. `graphs` is for a learner whose every backward pass follows its own forward one."""
    policy.forward_pass = graphs or FastPass()


class FastPass(ForwardPass):
    """Runs a built-in network's towers natively. Of any other, it skips what stands still on a screen."""

    def __init__(self) -> None:
        self._screens = WeakKeyDictionary[nn.Module, dict[str, _ScreenEncoders]]()  # of each network that has run
        self._towers = WeakKeyDictionary[nn.Module, tuple[object, NativeTowers | None]]()  # and their conditions

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the policy has other networks

    def takes_bootstraps(self, policy: Policy) -> bool:
        """Says so where a second pass would cost more than their needless gradients."""
        is_small = not (policy.state_size or any(leaf.axes for leaf in policy.leaves))
        return is_small and not any(map(has_hooks, policy.modules()))

    def __call__(
        self,
        policy: Policy,
        network: nn.Module,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None,
        cache: Cache | None,
    ) -> Output:
        towers = self.native_towers(policy, network)
        if towers and isinstance(network, Network) and towers.takes(obs, state, resets):
            return towers(policy, network, obs, state, resets)
        if network not in self._screens:
            found = {leaf.key: _ScreenEncoders(network, leaf) for leaf in policy.leaves if leaf.is_byte_screen}
            self._screens[network] = {key: encoders for key, encoders in found.items() if encoders.can_skip}
        inputs: dict[str, Encodable] = {}
        for key, normalise in policy.input_of.items():
            if key not in obs:
                continue
            encoders = self._screens[network].get(key)
            is_bytes = obs[key].dtype == torch.uint8 and obs[key].is_cpu
            if encoders and is_bytes and not any(map(has_hooks, (network, normalise, *encoders.layers))):
                inputs[key] = partial(encoders.encode, Screens(obs[key], len(state), normalise, cache))
            else:
                inputs[key] = normalise(obs[key])
        return Output(*network(inputs, state, resets))

    def native_towers(self, policy: Policy, network: nn.Module) -> NativeTowers | None:
        """Returns what runs a network as it now stands, unless that is for torch to do."""
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        condition = condition_of(network, policy.inputs)
        if network not in self._towers or self._towers[network][0] != condition:
            kernels = binding.load()
            towers = None if isinstance(kernels, str) else tried_towers(kernels, policy, network)
            self._towers[network] = condition, None if towers is None or is_wide(towers.struct) else towers
        return self._towers[network][1]


class _ScreenEncoders:
    """Runs a network's CNNs on one screen: natively in an actor and on one fp32 core, and otherwise in torch."""

    def __init__(self, network: nn.Module, leaf: Leaf) -> None:
        self.layers = list(network.modules())[1:]
        readers = [each.encoder for each in self.layers if type(each) is Branch and leaf.key in each.keys]
        self._patches = {cnn: ChangedPatchConv(leaf.shape, cnn) for cnn in readers if type(cnn) is CNN}
        self.can_skip = 0 < len(readers) == sum(map(bool, self._patches.values()))
        self._native = {cnn for cnn in self._patches if not isinstance(binding.load(), str) and NativeCNN.suits(cnn)}

    def encode(self, screens: Screens, encoder: nn.Module) -> Tensor:
        features = None
        if type(encoder) is CNN and encoder in self._patches:
            one_fp32_core = torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
            if encoder in self._native and (screens.cache is not None or one_fp32_core):
                features = NativeCNN(binding.load(), encoder)(screens)
            else:
                features = self._patches[encoder](screens)
        return encoder(screens.normalise(screens.pixels)) if features is None else features
