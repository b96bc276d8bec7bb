"""Gives the policy's modules faster subclasses. A module changes its class, and so keeps its weights' names."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from actorlearner.fast.changed_patches import ChangedPatchConv, Screens
from actorlearner.fast.graphs import Graphed
from actorlearner.fast.native import binding
from actorlearner.fast.native_cnn import NativeCNN
from actorlearner.fast.structs import has_hooks
from actorlearner.policy.encoders import CNN, EntityEncoder
from actorlearner.policy.network import Branch
from actorlearner.policy.outputs import Output, ScoredOutputs
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout


def accelerate_policy(policy: Any, graphs: Graphed | None = None) -> None:
    """Changes a policy in place. `graphs` is for a learner whose every backward pass follows its own forward pass."""
    policy.__class__ = FastPolicy
    policy.graphs = graphs
    policy.patched_keys = accelerate_layers(policy.network, policy)
    # With graphs, the rows of that pass must not vary with the time limits.
    policy.bootstraps_in_one_pass = not (graphs or policy.state_size or any(leaf.axes for leaf in policy.leaves))


def accelerate_layers(network: nn.Module, policy: Policy) -> set[str]:
    """Changes a network of the policy's kind in place. Returns the keys whose encoders take `Screens`."""
    screens = {leaf.key: leaf for leaf in policy.leaves if policy.input_of[leaf.key].is_screen}
    kernels = binding.load()
    patched = set()
    for module in network.modules():
        part: Any = module
        if type(module) is EntityEncoder:
            part.__class__ = TrimmedEntityEncoder
        elif type(module) is Branch and type(module.encoder) is CNN and (leaf := screens.get(part.keys[0])):
            encoder: Any = module.encoder
            if changed_patches := ChangedPatchConv(leaf.shape, encoder.convolutions):
                encoder.__class__ = PatchCNN
                encoder.changed_patches = changed_patches
                encoder.is_native = not isinstance(kernels, str) and NativeCNN.suits(encoder)
                patched.add(leaf.key)
    return patched


class TrimmedEntityEncoder(EntityEncoder):
    def forward(self, entities: Tensor) -> Tensor:
        """Leaves out the padding that all rows have. On a GPU, finding it would cost a wait and a changing shape."""
        if entities.is_cpu:
            entities = entities[:, : max(1, int(entities[..., -1].any(0).sum()))]
        return super().forward(entities)


class PatchCNN(CNN):
    """Skips what stands still: natively in an actor and in a learner with one fp32 core, and otherwise in torch."""

    changed_patches: ChangedPatchConv
    is_native: bool

    def forward(self, images: Any) -> Tensor:
        if isinstance(images, Screens):
            acting, hooked = images.memory is not None, any(map(has_hooks, self.modules()))
            one_fp32_core = torch.get_num_threads() == 1 and not torch.is_autocast_enabled("cpu")
            native = self.is_native and not hooked and (acting or one_fp32_core)
            if native and (features := NativeCNN(binding.load(), self)(images)) is not None:
                return features
            if native or hooked:
                images = images.normalise(images.pixels)
        return super().forward(images)

    def _convolve(self, images: Tensor | Screens) -> Tensor:
        x, done = self.changed_patches(images) if isinstance(images, Screens) else (images, 0)
        x = x.permute(0, 3, 1, 2)
        for layer in list(self.convolutions)[done:]:
            x = layer(x)
        return x.permute(0, 2, 3, 1).flatten(1)


class FastPolicy(Policy):
    graphs: Any
    patched_keys: set[str]
    bootstraps_in_one_pass: bool
    memory: dict[Any, Any] | None = None  # that of `Screens`, while an actor takes a step

    def forward(
        self,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None = None,
        network: nn.Module | None = None,
    ) -> Output:
        return super().forward(obs, state, resets, network or self.graphs)

    def normalised(self, obs: Mapping[str, Any], state: Tensor) -> dict[str, Any]:
        """Leaves screens as bytes, of which only the changed patches are normalised."""
        keys = self.patched_keys if state.is_cpu and not self.graphs else ()
        return {
            key: Screens(obs[key], len(state), normalise, self.memory) if key in keys else normalise(obs[key])
            for key, normalise in self.input_of.items()
            if key in obs
        }

    def autocast(self) -> AbstractContextManager:
        if self.graphs and self.precision != torch.float32:  # a capture does not allow the cache of cast weights
            return torch.autocast(self.device.type, self.precision, cache_enabled=False)
        return super().autocast()

    def unroll(self, batch: Rollout) -> ScoredOutputs:
        """Also runs the bootstrap observations, where a second pass would cost more than their needless gradients."""
        if not self.bootstraps_in_one_pass:
            return super().unroll(batch)
        count = batch.log_prob.numel()
        rows = {key: torch.cat([array.flatten(0, 1), batch.final_obs[key]]) for key, array in batch.obs.items()}
        outputs, values, state = self(rows, batch.state)
        scored = self.scored(Output(outputs[:, :count], values[:count], state), batch)
        scored.bootstrap_values = values.detach()[count:]
        return scored
