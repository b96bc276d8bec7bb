"""Does what `Policy.predict` does with no NumPy, so that it can be traced."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from actorlearner.policy.heads import bounded
from actorlearner.policy.policy import Policy
from actorlearner.spaces import AGENT
from actorlearner.spaces.description import Path, walk
from actorlearner.spaces.observations import MASK, Leaf


class Standalone(nn.Module):
    """Takes the observation's leaves, the mask, the agent and the state; gives the action's leaves and the next state.

    A row of the state holds the core's, then each frame stack, and last a 1 once the stacks are filled. A stack of
    numbers that float32 cannot hold is split in two: their nearest float32 values, and what those leave over.
    A graph cannot raise an error, so a row that `predict` would refuse gets `no_action`, and a state of NaN.
    """

    def __init__(self, policy: Policy, samples: bool = False) -> None:
        super().__init__()
        self.policy = policy.eval()
        self.samples = samples
        known = policy.spaces
        blank = {leaf.key: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in known.actor_leaves}
        stacks = policy.frontend.prepare(blank, (), np.ones(1, bool))[1]
        self._stacks = [stack.shape[1:] for stack in stacks]
        self._is_split = [not np.can_cast(stack.dtype, np.float32) for stack in stacks]
        floats = sum(stack.size * (1 + is_split) for stack, is_split in zip(stacks, self._is_split, strict=True))
        self.state_size = policy.state_size + floats + bool(stacks)
        self._leaves = [*known.actor_leaves, *known.mask_leaves]
        if known.agent_ids:  # the file takes an agent's number
            self._leaves.append(Leaf(AGENT, (), np.dtype(np.int64), sizes=(len(known.agent_ids),), starts=(0,)))
        self.parts = dict(walk(known.action_space, declared=True))
        self.inputs = [_name("observation", leaf.path) for leaf in known.actor_leaves] + [MASK] * bool(known.mask)
        self.inputs += ["agent"] * bool(known.agent_ids)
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
        prepared, stacks = self._prepare(raw, state)
        outputs, _, core = policy(prepared, state[:, : policy.state_size])
        results = list(self._actions(self._choose(bounded(outputs), raw.get(MASK)), refused))
        if self.state_size:
            next_state = torch.cat([core, *stacks] if policy.state_size else stacks, 1)
            results.append(next_state.masked_fill(refused[:, None], math.nan))
        return results[0] if len(results) == 1 else tuple(results)

    def _refused(self, raw: dict[str, Tensor], state: Tensor) -> Tensor:
        """Returns [N]: which rows hold a NaN, an infinity or a category outside its space, or an empty mask."""
        faults = [_faulty(leaf, raw[leaf.key]) for leaf in self._leaves if leaf.sizes or leaf.dtype.kind == "f"]
        if MASK in raw:
            choices = self.policy.spaces.actions.choices
            faults += [raw[MASK][:, choice].float().sum(1) == 0 for choice in choices]
        if self.state_size:
            faults.append(state.isnan())
        counts = (each[..., None].flatten(1).float().sum(1) for each in faults)
        return sum(counts, torch.zeros(state.shape[0])) > 0

    def _choose(self, outputs: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        head = self.policy.head
        if not self.samples:
            return head.mode(outputs, mask)
        with _TraceableNoise():
            return head.sample(outputs, mask, self.policy.epsilon)

    def _prepare(self, raw: dict[str, Tensor], state: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        stacks = list[Tensor]()

        def push(frames: int, new: Tensor) -> Tensor:
            shape = self._stacks[len(stacks)]
            start = self.policy.state_size + sum(each.shape[1] for each in stacks)
            size, is_split = math.prod(shape), self._is_split[len(stacks)]
            before = state[:, start : start + size]
            if is_split:
                before = before.double() + state[:, start + size : start + 2 * size].double()
            floats = new.to(before.dtype)
            shifted = torch.cat([before.reshape(-1, *shape)[..., new.shape[-1] :], floats], -1).flatten(1)
            stack = torch.where(state[:, -1:] > 0, shifted, torch.cat([floats] * frames, -1).flatten(1))
            stacks.append(_split(stack) if is_split else stack)
            return stack.reshape(-1, *shape).to(new.dtype)

        prepared = self.policy.frontend.prepare_tensors(raw, lambda step, new: push(step.frames, new))
        return prepared, [*stacks, torch.ones_like(state[:, -1:])] if stacks else []

    def _actions(self, chosen: dict[str, Tensor], refused: Tensor) -> Iterator[Tensor]:
        """Yields each part of the action as the env takes it, but for the rows that are `refused`."""
        actions = self.policy.spaces.actions
        space: Any
        for path, space in self.parts.items():
            columns = actions.columns[path]
            marker = no_action(space)
            dtype = torch.from_numpy(marker).dtype
            rows = refused.reshape(-1, *[1] * len(space.shape))
            if path not in actions.affine:
                (start,) = _constants([getattr(space, "start", 0)], torch.int64)
                yield _marked(chosen["discrete"][:, columns].reshape(-1, *space.shape) + start, rows, marker).to(dtype)
                continue
            # Some runtimes have no float64, so it is used only where the space needs it.
            wide = torch.float32 if dtype == torch.float32 else torch.float64
            centre, half_range, low, high = _constants([*actions.affine[path], space.low, space.high], wide)
            values = centre + half_range * chosen["continuous"][:, columns].reshape(-1, *space.shape).to(wide)
            values = (values if dtype.is_floating_point else values.round()).maximum(low).minimum(high)
            yield _marked(values if dtype.is_floating_point else values.long(), rows, marker).to(dtype)


class _TraceableNoise(TorchFunctionMode):
    """Lets a head draw its noise by operations that every format has, for a batch of any size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.special.ndtri:  # a head gives it uniform noise, to get a Gaussian's
            return torch.randn_like(args[0])
        # Even a generator of None selects a kernel that needs a fixed shape.
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "generator"})


def no_action(space: Any) -> np.ndarray:
    """Returns a value that cannot pass for an action, in the dtype of the file's output.

    It is NaN, or the end of an integer dtype that lies outside the space. A space that fills its dtype gets int64.
    """
    dtype = np.dtype(space.dtype)
    if dtype.kind == "f":
        return np.array(np.nan, dtype)
    if dtype.kind != "b":
        limits = np.iinfo(dtype)
        end = np.array(limits.min or min(limits.max, 2**63 - 1), dtype)
        if not np.any((_lowest(space) <= end) & (end <= _highest(space))):
            return end
    return np.array(np.iinfo(np.int64).min)


def _lowest(space: Any) -> Any:
    return getattr(space, "low", getattr(space, "start", 0))


def _highest(space: Any) -> Any:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start + ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)
    return getattr(space, "high", 1)


def _marked(values: Tensor, rows: Tensor, marker: np.ndarray) -> Tensor:
    return torch.where(rows, torch.tensor(marker.item(), dtype=values.dtype), values)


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


def _constants(arrays: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    return [torch.tensor(np.asarray(array).tolist(), dtype=dtype) for array in arrays]


def _name(root: str, path: Path) -> str:
    return ".".join(map(str, (root, *path)))
