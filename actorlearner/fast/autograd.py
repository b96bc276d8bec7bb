"""Runs a built-in network's towers in the kernels as one autograd function, which serves any loss and any head.

The output layer stays in torch, so that the features are a step of the graph, as they are without the kernels.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import functional_call

from actorlearner.fast.native.binding import STRUCTS, Kernels, Struct
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.fast.native_network import LEAST_LARGE_GRIDS, has_large_grid, is_plain_mlp, network_struct, view
from actorlearner.policy.network import Network
from actorlearner.policy.outputs import Output
from actorlearner.policy.policy import Policy

_REMEMBERED_SHAPES = 16
_LEAST_MLP_WORK = 10**6  # multiply-adds of a pass, below which an MLP's few steps in torch cost less than a call


class NativeTowers:
    """Holds the description of one network, which is right until a module is changed or a tensor moves."""

    def __init__(self, kernels: Kernels, policy: Policy, network: Network) -> None:
        """Raises Unsupported if the kernels cannot run it."""
        self.kernels = kernels
        self.inputs = NativeInputs(policy)
        self.of_tower = [{p: name for name, p in tower.named_parameters()} for tower in network.towers]
        self.parameters: list[Tensor] = list(network.towers.parameters())
        starts = list(accumulate((parameter.numel() for parameter in network.parameters()), initial=0))
        self.size = starts.pop()
        offsets: dict[Tensor, int] = dict(zip(network.parameters(), starts, strict=True))
        # For each tower, the shape, strides and start of its parameters' gradients within the flat one.
        self.places = [[(p.shape, p.stride(), offsets[p]) for p in own] for own in self.of_tower]
        self.struct = network_struct(network, self.inputs, offsets)
        self.unroll = lru_cache(_REMEMBERED_SHAPES)(self._describe_unroll)
        self._leaves = policy.leaves
        self._least_rows = LEAST_LARGE_GRIDS if has_large_grid(self.struct) else 1
        if is_plain_mlp(self.struct):
            self._least_rows += _LEAST_MLP_WORK // self.size

    def _describe_unroll(self, length: int, slots: int, threads: int) -> tuple[Struct, int]:
        """Returns the struct for a batch of this shape, and the size of its tape."""
        unroll = STRUCTS["Unroll"](network=self.struct, threads=threads, length=length, slots=slots)
        size = np.zeros(1, np.int64)
        self.kernels.run(STRUCTS["MeasureTape"](unroll=unroll, size=size))
        return unroll, int(size[0])

    def takes(self, obs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None) -> bool:
        """Says whether these are ordinary arguments, and enough rows. Torch deals with all others, or refuses them."""
        leaves = [leaf for leaf in self._leaves if leaf.key in obs or not leaf.critic_only]
        if not all(leaf.key in obs and _is_plain(obs[leaf.key]) for leaf in leaves):
            return False
        rows = len(obs[leaves[0].key])
        if rows < self._least_rows or any(obs[leaf.key].shape != (rows, *leaf.shape) for leaf in leaves):
            return False
        if not self.struct.state_size:
            return True
        if not (_is_plain(state.detach()) and forward_ad.unpack_dual(state).tangent is None):
            return False
        if state.dtype != torch.float32 or state.shape[1:] != (self.struct.state_size,) or not len(state):
            return False
        length, rest = divmod(rows, len(state))
        return not rest and (resets is None or (resets.dtype == torch.bool and resets.shape == (length, len(state))))

    def __call__(
        self, policy: Policy, network: Network, obs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None
    ) -> Output:
        obs = {leaf.key: obs[leaf.key] for leaf in self._leaves if leaf.key in obs}
        if not self.struct.state_size:
            resets = None
        if torch.is_grad_enabled() and any(each.requires_grad for each in (state, *self.parameters)):
            # The backward pass reads them again, and by then the caller may have written over its own.
            obs = {key: tensor.clone() for key, tensor in obs.items()}
            run = Run(self, policy, network, obs, None if resets is None else resets.clone())
            next_state, *features = _Towers.apply(run, state, *self.parameters)
        else:
            next_state, *features = Run(self, policy, network, obs, resets).forward(state, keeps_tape=False)
        next_state = next_state if self.struct.state_size else state
        return Output(*outputs_of(policy, network, obs, features), next_state, features[0])


def outputs_of(
    policy: Policy, network: Network, obs: Mapping[str, Tensor], features: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the values as the network does, but in fewer of torch's steps."""
    outputs, values = _output_layer(network, features)
    entities = policy.normalised({pick["key"]: obs[pick["key"]] for pick in policy.picks.decided})
    return network.with_picks(outputs, features[0], entities), values


def _output_layer(network: Network, features: list[Tensor]) -> tuple[Tensor, Tensor]:
    weight = network.output.weight
    bias = network.output.bias[:, None]
    if len(network.towers) == 1:
        joined = torch.addmm(bias, weight, features[0].T)
        return joined[:-1], joined[-1]
    weights = weight.split_with_sizes([len(weight) - 1, 1])
    biases = bias.split_with_sizes([len(bias) - 1, 1])
    outputs, *values = map(torch.addmm, biases, weights, [each.T for each in features])
    return outputs, values[0].view(-1) if values else torch.full_like(outputs[0], torch.nan)


def _is_plain(tensor: Tensor) -> bool:
    """Says whether a tensor is numbers in the CPU's memory, by which no kind of derivative is being taken."""
    if type(tensor) is not Tensor or forward_ad.unpack_dual(tensor).tangent is not None:
        return False
    try:
        tensor.numpy()
    except (RuntimeError, TypeError):
        return False
    return True


@dataclass
class Run:
    """Holds one forward pass, and what its backward pass needs."""

    towers: NativeTowers
    policy: Policy
    network: Network
    obs: dict[str, Tensor]
    resets: Tensor | None

    def forward(self, state: Tensor, keeps_tape: bool) -> list[Tensor]:
        """Returns the next state, and the features of each tower that has all of its inputs."""
        towers = self.towers
        network = towers.struct
        rows = len(next(iter(self.obs.values())))
        first = _array(state) if network.state_size else np.empty((rows, 0), np.float32)
        unroll, tape_size = towers.unroll(rows // len(first), len(first), torch.get_num_threads())
        towers.inputs.refresh()
        self._state_shape = first.shape
        self._shared = {
            "unroll": unroll,
            "obs": towers.inputs.rows(self.obs, (rows,)),
            "resets": None if self.resets is None else _array(self.resets),
            "tape_size": tape_size,
        }
        self.tape = torch.empty(tape_size, dtype=torch.float32) if keeps_tape else None
        count = network.tower_count if len(self.obs) == len(self.policy.leaves) else 1
        features = [np.empty((rows, network.features), np.float32) for _ in range(count)]
        next_state = first.copy() if network.state_size else np.empty((len(state), 0), np.float32)
        call = STRUCTS["TowersForward"](
            **self._shared,
            state=first,
            tape=None if self.tape is None else self.tape.numpy(),
            features=features[0],
            critic_features=features[1] if count > 1 else None,
            next_state=next_state if network.state_size else first,
        )
        towers.kernels.run(call)
        return [torch.from_numpy(each) for each in (next_state, *features)]

    def backward(self, tape: Tensor, d_next: Tensor | None, d_features: list[Tensor | None]) -> list[Tensor | None]:
        """Returns the gradients of the state and the parameters. Those of a tower that no gradient reaches are None."""
        towers = self.towers
        if d_next is not None:
            shape = len(next(iter(self.obs.values()))), towers.struct.features
            d_features = [torch.zeros(shape) if each is None else each for each in d_features]
        given = [None if each is None else _array(each) for each in d_features]
        d_state = np.zeros(self._state_shape, np.float32) if d_next is None else _array(d_next).copy()
        gradient = torch.empty(towers.size, dtype=torch.float32)
        call = STRUCTS["TowersBackward"](
            **self._shared,
            tape=tape.numpy(),
            d_features=given[0],
            d_critic_features=given[1] if given[1:] else None,
            d_state=d_state,
            size=towers.size,
            gradient=gradient.numpy(),
        )
        towers.kernels.run(call)
        of_parameters = [
            None if each is None else gradient.as_strided(*place)
            for places, each in zip_longest(towers.places, given)
            for place in places
        ]
        return [torch.from_numpy(d_state) if d_state.size else None, *of_parameters]

    def backward_in_torch(self, inputs: list[Tensor], gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """Does what `backward` does with a graph of its own, which can be differentiated again."""
        # The gradients are taken at views, or they would also count the way through the pass that made the state.
        views = [each.view_as(each) for each in inputs]
        view_of = dict(zip(self.towers.parameters, views[1:], strict=True))
        normalised = self.policy.normalised(self.obs)
        states = list(views[0].tensor_split(len(self.network.towers), 1))
        features = []
        for index, tower in enumerate(self.network.towers[: len(gradients) - 1]):
            weights = {name: view_of[p] for p, name in self.towers.of_tower[index].items()}
            own, states[index] = functional_call(tower, weights, (normalised, states[index], self.resets))
            features.append(own)
        pairs = zip((torch.cat(states, 1), *features), gradients, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        if not used:
            return [None] * len(inputs)
        results, given = zip(*used, strict=True)
        wanted = [each for each in views if each.requires_grad]
        found = iter(torch.autograd.grad(results, wanted, given, create_graph=True, allow_unused=True))
        return [next(found) if each.requires_grad else None for each in views]


class _Towers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Run, state: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        results = run.forward(state, keeps_tape=True)
        context.run = run
        context.set_materialize_grads(False)
        # Autograd frees these after the backward pass, and refuses one if a parameter has been changed in place.
        context.save_for_backward(run.tape, state, *parameters)
        run.tape = None
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *inputs = context.saved_tensors
        if all(each is None for each in gradients):
            return (None,) * (1 + len(inputs))
        if torch.is_grad_enabled():
            return None, *context.run.backward_in_torch(inputs, gradients)
        return None, *context.run.backward(tape, gradients[0], list(gradients[1:]))


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(view(tensor))
