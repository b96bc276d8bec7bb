"""Wraps a policy's step in tensors alone, so that it can be traced."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actorlearner.data.spaces import AGENT
from actorlearner.data.spaces.description import Path
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.policy.env_actions import TensorActions
from actorlearner.policy.feedback import REWARD
from actorlearner.policy.policy import Policy
from actorlearner.policy.runner import Carry
from actorlearner.policy.step import blank, step


class Standalone(nn.Module):
    """Takes the observation's leaves, the mask, the agent, the reward and the state; gives the action and a state.

    A row of the state holds the core's, each frame stack and the last action, and then a 1 once those are filled.
    A stack of numbers that float32 cannot hold is split in two: their nearest float32 values, and what is left over.
    A graph cannot raise an error, so a row that `predict` would refuse gets `no_action`, and a state of NaN.
    """

    def __init__(self, policy: Policy, samples: bool = False) -> None:
        super().__init__()
        self.policy = policy.eval()
        self.samples = samples
        known = policy.spaces
        carry = blank(policy, 1)
        stacks = *carry.stacks, *carry.last.values()
        self._last_keys = list(carry.last)
        self._stacks = [(stack.shape[1:], not np.can_cast(stack.numpy().dtype, np.float32)) for stack in stacks]
        floats = sum(math.prod(shape) * (1 + is_split) for shape, is_split in self._stacks)
        self.state_size = policy.state_size + floats + bool(stacks)
        self._actions = TensorActions(known.actions, policy.device)
        self._leaves = [*known.actor_leaves, *known.mask_leaves]
        if known.agent_ids:  # the file takes an agent's number
            self._leaves.append(Leaf(AGENT, (), np.dtype(np.int64), sizes=(len(known.agent_ids),), starts=(0,)))
        self.sees_reward = REWARD in policy.input_of
        if self.sees_reward:
            self._leaves.append(Leaf(REWARD, (), np.dtype(np.float32), low=0, high=0))
        self.parts = self._actions.spaces
        self.inputs = [_name("observation", leaf.path + leaf.suffix) for leaf in known.actor_leaves]
        self.inputs += [MASK] * bool(known.mask) + ["agent"] * bool(known.agent_ids) + ["reward"] * self.sees_reward
        self.outputs = [_name("action", path) for path in self.parts]
        if self.state_size:
            self.inputs.append("state")
            self.outputs.append("next_state")

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        policy = self.policy
        raw = {leaf.key: x for leaf, x in zip(self._leaves, inputs, strict=False)}
        state = inputs[-1] if self.state_size else torch.zeros(inputs[0].shape[0], 0)
        refused = self._refused(raw, state)
        raw = {leaf.key: _inside(leaf, raw[leaf.key]) for leaf in self._leaves}
        if AGENT in raw:
            raw[AGENT] = (raw[AGENT][:, None] == torch.arange(len(policy.spaces.agent_ids))).float()
        if REWARD in raw:
            raw[REWARD] = raw[REWARD][:, None]
        with _TraceableNoise():
            chosen, carry = step(policy, raw, *self._unpacked(state), deterministic=not self.samples)
        results = []
        for path, values in self._actions.parts(chosen):
            marker = no_action(self.parts[path])
            rows = refused.reshape(-1, *[1] * (values.ndim - 1))
            marked = torch.where(rows, torch.tensor(marker.item(), dtype=values.dtype), values)
            results.append(marked.to(torch.from_numpy(marker).dtype))
        if self.state_size:
            results.append(self._packed(carry).masked_fill(refused[:, None], math.nan))
        return results[0] if len(results) == 1 else tuple(results)

    def _refused(self, raw: dict[str, Tensor], state: Tensor) -> Tensor:
        """Returns [N]: which rows hold a NaN, a value outside its space, an empty mask or too many entities."""
        faults = [_faulty(leaf, raw[leaf.key]) for leaf in self._leaves if leaf.sizes or leaf.dtype.kind == "f"]
        if MASK in raw:
            choices = self.policy.spaces.actions.choices
            faults += [raw[MASK][:, choice].float().sum(1) == 0 for choice in choices]
        for leaf in self._leaves:
            if (most := self.policy.picks.nameable(leaf.key)) and most < leaf.shape[0]:
                faults.append(raw[leaf.key][:, most:] != 0)
        if self.state_size:
            faults.append(state.isnan())
        counts = (each[..., None].flatten(1).float().sum(1) for each in faults)
        return sum(counts, torch.zeros(state.shape[0])) > 0

    def _unpacked(self, state: Tensor) -> tuple[Carry, Tensor | None]:
        """Returns the carry in a state, with its stacks as floats, and which rows have none yet."""
        stacks, start = [], self.policy.state_size
        for shape, is_split in self._stacks:
            size = math.prod(shape)
            stack = state[:, start : start + size]
            if is_split:
                stack = stack.double() + state[:, start + size : start + 2 * size].double()
            stacks.append(stack.reshape(-1, *shape))
            start += size * (1 + is_split)
        frames = len(stacks) - len(self._last_keys)
        last = dict(zip(self._last_keys, stacks[frames:], strict=True))
        carry = Carry(state[:, : self.policy.state_size], tuple(stacks[:frames]), last)
        return carry, state[:, -1] <= 0 if stacks else None

    def _packed(self, carry: Carry) -> Tensor:
        parts = [carry.core] if self.policy.state_size else []
        for stack, (_, is_split) in zip((*carry.stacks, *carry.last.values()), self._stacks, strict=True):
            parts.append(_split(stack.flatten(1)) if is_split else stack.flatten(1))
        return torch.cat([*parts, torch.ones_like(parts[-1][:, :1])] if self._stacks else parts, 1)


class _TraceableNoise(TorchFunctionMode):
    """Lets a head draw its noise by operations that every format has, for a batch of any size."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        # Even a generator of None selects a kernel that needs a fixed shape.
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})


def no_action(space: Space) -> np.ndarray:
    """Returns a value that cannot pass for an action, in the dtype of the file's output.

    It is NaN, or the end of an integer dtype that lies outside the space. A space that fills its dtype gets int64.
    """
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f":
        return np.array(np.nan, dtype)
    if dtype.kind != "b":
        limits = np.iinfo(dtype.name)
        end = np.array(limits.min or min(limits.max, 2**63 - 1), dtype)
        if not any(np.any(each == end) for each in _ends(space)):
            return end
    return np.array(np.iinfo(np.int64).min)


def _ends(space: Space) -> tuple[np.ndarray | np.integer | int, ...]:
    """Returns the lowest and the highest values of a space of whole numbers."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start, space.start + ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def _split(stack: Tensor) -> Tensor:
    nearest = stack.float()
    rest = (stack - nearest.double()).float().masked_fill(nearest.abs() == math.inf, 0)
    return torch.cat([nearest, rest], 1)


def _faulty(leaf: Leaf, x: Tensor) -> Tensor:
    """Returns which entries `Leaf.outside` or `Leaf.faulty` would find."""
    if leaf.sizes:
        return x.long() != _inside(leaf, x).long()
    # Some runtimes find infinities and NaNs only by comparing, and not in every dtype.
    x = x if x.dtype == torch.float64 else x.float()
    low, high = _constants([np.where(np.isinf(end), end, 0) for end in (leaf.low, leaf.high)], x.dtype)
    return ~((x.abs() < math.inf) | (x == low) | (x == high))


def _inside(leaf: Leaf, x: Tensor) -> Tensor:
    """Moves categories into their space, since an index outside it would fail the whole batch."""
    if not leaf.sizes:
        return x
    starts, sizes = (np.reshape(each, leaf.shape) for each in (leaf.starts, leaf.sizes))
    low, high = _constants([starts, starts + sizes - 1], torch.int64)
    return torch.where(x.long() < low, low, torch.where(x.long() > high, high, x.long())).to(x.dtype)


def _constants(arrays: Sequence[ArrayLike], dtype: torch.dtype) -> list[Tensor]:
    return [torch.tensor(np.asarray(array).tolist(), dtype=dtype) for array in arrays]


def _name(root: str, path: Path) -> str:
    return ".".join(map(str, (root, *path)))
