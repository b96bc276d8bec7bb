"""Does what `Policy.predict` does with no NumPy, so that it can be traced."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.policy.heads import bounded
from actorlearner.policy.policy import Policy
from actorlearner.spaces.description import Path, walk
from actorlearner.spaces.observations import MASK


class Standalone(nn.Module):
    """Takes the observation's leaves, the mask and the state; gives the action's leaves and the next state.

    A row of the state holds the core's, then each frame stack, and last a 1 once the stacks are filled.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy.eval()
        spaces = policy.spaces
        blank = {leaf.key: np.zeros((1, *leaf.shape), leaf.dtype) for leaf in spaces.actor_leaves}
        stacks = policy.frontend.prepare(blank, (), np.ones(1, bool))[1]
        self._stacks = [stack.shape[1:] for stack in stacks]
        self.state_size = policy.state_size + sum(stack.size for stack in stacks) + bool(stacks)
        self._leaves = [*spaces.actor_leaves, *spaces.mask_leaves]
        self.parts = dict(walk(spaces.action_space, declared=True))
        self.inputs = [_name("observation", leaf.path) for leaf in spaces.actor_leaves] + [MASK] * bool(spaces.mask)
        self.outputs = [_name("action", path) for path in self.parts]
        if self.state_size:
            self.inputs.append("state")
            self.outputs.append("next_state")

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        policy = self.policy
        raw = {leaf.key: x for leaf, x in zip(self._leaves, inputs, strict=False)}
        state = inputs[-1] if self.state_size else torch.zeros(inputs[0].shape[0], 0)
        prepared, stacks = self._prepare(raw, state)
        outputs, _, core = policy(prepared, state[:, : policy.state_size])
        results = list(self._actions(policy.head.mode(bounded(outputs), raw.get(MASK))))
        if self.state_size:
            results.append(torch.cat([core, *stacks] if policy.state_size else stacks, 1))
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare(self, raw: dict[str, Tensor], state: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        stacks = list[Tensor]()

        def push(frames: int, new: Tensor) -> Tensor:
            shape = self._stacks[len(stacks)]
            start = self.policy.state_size + sum(each.shape[1] for each in stacks)
            before = state[:, start : start + math.prod(shape)].reshape(-1, *shape)
            floats = new.float()
            shifted = torch.cat([before[..., new.shape[-1] :], floats], -1).flatten(1)
            stacks.append(torch.where(state[:, -1:] > 0, shifted, torch.cat([floats] * frames, -1).flatten(1)))
            return stacks[-1].reshape(-1, *shape).to(new.dtype)

        prepared = self.policy.frontend.prepare_tensors(raw, lambda step, new: push(step.frames, new))
        return prepared, [*stacks, torch.ones_like(state[:, -1:])] if stacks else []

    def _actions(self, chosen: dict[str, Tensor]) -> Iterator[Tensor]:
        """Yields each part of the action as the env takes it."""
        actions = self.policy.spaces.actions
        space: Any
        for path, space in self.parts.items():
            columns = actions.columns[path]
            dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
            if path not in actions.affine:
                (start,) = _constants([getattr(space, "start", 0)], torch.int64)
                yield (chosen["discrete"][:, columns].reshape(-1, *space.shape) + start).to(dtype)
                continue
            # Some runtimes have no float64, so it is used only where the space needs it.
            wide = torch.float32 if dtype == torch.float32 else torch.float64
            centre, half_range, low, high = _constants([*actions.affine[path], space.low, space.high], wide)
            values = centre + half_range * chosen["continuous"][:, columns].reshape(-1, *space.shape).to(wide)
            yield (values if dtype.is_floating_point else values.round()).maximum(low).minimum(high).to(dtype)


def _constants(arrays: Sequence[Any], dtype: torch.dtype) -> list[Tensor]:
    return [torch.tensor(np.asarray(array).tolist(), dtype=dtype) for array in arrays]


def _name(root: str, path: Path) -> str:
    return ".".join(map(str, (root, *path)))
