"""Turns what a tensor env gives into checked transitions. No step waits for the device, or copies from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.adapters.adapter import Closers
from actorlearner.envs.adapters.step_arrays import lists_rows
from actorlearner.envs.adapters.vector import VectorAdapter
from actorlearner.envs.batch import MOST_BAD_STEPS
from actorlearner.envs.stalls import close_in_time
from actorlearner.envs.tensor.checks import Checks
from actorlearner.envs.tensor.interfaces import FINAL_KEYS, Info
from actorlearner.envs.tensor.scores import Scores
from actorlearner.errors import EnvFault, UsageError

Tensors = dict[str, Tensor]


@dataclass(slots=True)
class TensorStep:
    """Holds one step. Its tensors may be the env's own buffers, which are good until the next `send`."""

    obs: Tensors  # [B, ...], to act on next
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    # [B, ...], whose rows mean something where the step was truncated; None if the env gave none.
    final_obs: Tensors | None
    final_slots: None = None  # which stands for all


class TensorBatch:
    """Steps envs as an `EnvBatch` does, in tensors. The host reads episodes and faults once in a rollout, by `take`."""

    def __init__(self, adapter: VectorAdapter, spaces: Spaces, closers: Closers, device: torch.device) -> None:
        for leaf in spaces.leaves:
            if leaf.is_padded:
                raise UsageError(f"{leaf.name} varies in size, which no tensor can hold. Pad it into a Box.")
        self.adapter = adapter  # which answers questions and calls, and does not step
        self.spaces = spaces  # final only after `reset`, which shows whether the info has masks
        self.size = adapter.size
        self.device = device
        self.first_slot = 0
        self.episodes: dict[str, np.ndarray] = {}  # none, since only `take` waits for them
        self._closers = closers
        self._checks = Checks(self.size, device)
        self._env_device = device
        self._bad_streak = torch.zeros(self.size, device=device)
        self._last_fault = ""

    @torch.no_grad()
    def reset(self, seed: int) -> Tensors:
        given, info = self.adapter.env.reset(seed=seed)
        if self.spaces.mask is None and MASK in info:
            self.spaces = self.spaces.with_mask("info")
        obs, self._faulty_before = self._observations(given, info)
        self._env_device = self.spaces.leaves[0].pick(given).device
        self._scores = Scores(self.size, self.device)
        return obs

    def send(self, actions: object) -> None:
        """Starts a step, with actions as `TensorActions.for_env` gives them."""
        self._actions = actions if self._env_device == self.device else moved(actions, self._env_device)

    @torch.no_grad()
    def recv(self) -> TensorStep:
        """Finishes the step. One from or to a faulty observation, or with such a reward, is not valid."""
        checks = self._checks
        given, reward, terminated, truncated, info = self.adapter.env.step(self._actions)
        reward = checks.tensor(reward, "the reward")
        terminated = checks.tensor(terminated, "terminated").bool()
        truncated = checks.tensor(truncated, "truncated").bool()
        ended = terminated | truncated
        final_info = found if isinstance(found := info.get("final_info"), Mapping) else None
        self._scores.add(reward, ended, info if final_info is None else final_info)
        obs, faulty_now = self._observations(given, info)
        reward = reward.float()
        bad = checks.fault("reward is not finite.", ~reward.isfinite()) | self._faulty_before | (faulty_now > ended)
        self._faulty_before = faulty_now
        final_obs = None
        if (key := next((key for key in FINAL_KEYS if info.get(key) is not None), None)) is not None:
            final_obs, faulty = self._final_observations(info, key, final_info or {}, truncated > terminated)
            bad |= faulty
        self._bad_streak.add_(1).mul_(bad)
        return TensorStep(obs, reward.nan_to_num(0, 0, 0), terminated, truncated, ~bad, final_obs or None)

    def take(self) -> tuple[dict[str, np.ndarray], list[str]]:
        """Waits for the device, and returns the episodes and faults since the last call or raises what was wrong."""
        faults = self._checks.take()
        self._last_fault = faults[-1] if faults else self._last_fault
        if faults and self._bad_streak.max() >= MOST_BAD_STEPS:
            raise EnvFault(f"{self._last_fault} It has been so for {MOST_BAD_STEPS} steps in a row.")
        return self._scores.take(), faults

    def close(self) -> None:
        close_in_time(self._closers)

    def _observations(self, given: object, info: Info) -> tuple[Tensors, Tensor]:
        """Returns the leaves and the mask, and which slots had a faulty number."""
        obs, faulty = self._leaves(given, None)
        if (source := self.spaces.mask) is None:
            if MASK in info:
                raise EnvFault(f"step's info has an {MASK}, but reset's has none. Give it in both.")
            return obs, faulty
        if source == "method":
            obs[MASK] = self._mask({MASK: self.adapter.call([0], "action_masks", (), {})[0]})
        else:
            obs[MASK] = self._mask(info if source == "info" else given)
        empty = self._any(~obs[MASK][:, choice].any(1) for choice in self.spaces.actions.choices)
        self._checks.problem("the action mask allows nothing. End the episode, or allow a no-op.", empty)
        return obs, faulty

    def _final_observations(self, info: Info, key: str, final_info: Info, cut: Tensor) -> tuple[Tensors, Tensor]:
        given, present = info[key], info.get(f"_{key}")
        if lists_rows(given):
            rows = [row is not None for row in given]
            present = torch.tensor(rows, device=self.device)
            given = _stacked([row for row in given if row is not None], np.cumsum(rows).clip(1) - 1)
        if present is not None:
            missing = cut > torch.as_tensor(present, device=self.device)
            self._checks.problem(f'its episode was truncated, but info["{key}"] has nothing for it.', missing)
        if given is None:
            return {}, torch.zeros_like(cut)
        final, faulty = self._leaves(given, cut)
        if self.spaces.mask:
            holder = given if self.spaces.mask == "observation" else final_info
            everything = cut.new_ones(self.size, self.spaces.actions.logits)
            final[MASK] = self._mask(holder) if MASK in holder else everything
        return {key: tensor.clone() for key, tensor in final.items()}, faulty

    def _leaves(self, given: object, rows: Tensor | None) -> tuple[Tensors, Tensor]:
        checked = {leaf.key: self._checks.leaf(leaf, given, rows) for leaf in self.spaces.leaves}
        faulty = self._any(slots for _, slots in checked.values() if slots is not None)
        return {key: values for key, (values, _) in checked.items()}, faulty

    def _mask(self, holder: Any) -> Tensor:
        if MASK not in holder:
            raise EnvFault(f"the step gave no {MASK}, though the env has one.")
        return self._checks.tensor(holder[MASK], "the action mask", [self.spaces.actions.logits]).bool()

    def _any(self, marks: Iterable[Tensor]) -> Tensor:
        found = list(marks)
        return (
            reduce(torch.logical_or, found) if found else torch.zeros(self.size, dtype=torch.bool, device=self.device)
        )


def moved(nested: object, device: torch.device) -> object:
    """Returns nested arrays or tensors as tensors on a device."""
    if isinstance(nested, dict):
        return {key: moved(part, device) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple(moved(part, device) for part in nested)
    return torch.as_tensor(nested, device=device)


def _stacked(rows: list[Any], order: np.ndarray) -> Any:
    """Returns nested rows as one batch in this order, or None if there are none."""
    if not rows:
        return None
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows], order) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(_stacked(list(parts), order) for parts in zip(*rows, strict=True))
    return torch.stack([torch.as_tensor(rows[index]) for index in order])
