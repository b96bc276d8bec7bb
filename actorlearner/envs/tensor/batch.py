"""Turns what a tensor env gives into checked transitions. No step waits for the device, or copies from it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from actorlearner.data.rollout import join_episodes
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.envs.adapters.adapter import Closers
from actorlearner.envs.adapters.infos import MOST_SUMS
from actorlearner.envs.adapters.step_arrays import lists_rows
from actorlearner.envs.adapters.vector import VectorAdapter
from actorlearner.envs.batch import MOST_BAD_STEPS, MOST_FAULTS, Step
from actorlearner.envs.stalls import close_in_time
from actorlearner.envs.tensor.interfaces import FINAL_KEYS, NO_TENSOR, Info, final_key, lacks_a_group, moved
from actorlearner.errors import EnvFault, UsageError
from actorlearner.processes import hardware

Tensors = dict[str, Tensor]
log = logging.getLogger(__name__)
_NO_SCORES = (*FINAL_KEYS, MASK)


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
    def recv(self) -> Step[Tensor]:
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
        if key := final_key(info):
            final_obs, faulty = self._final_observations(info, key, final_info or {}, truncated > terminated)
            bad |= faulty
        self._bad_streak.add_(1).mul_(bad)
        return Step(obs, reward.nan_to_num(0, 0, 0), terminated, truncated, ~bad, final_obs or None)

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
        used = [key for leaf in self.spaces.leaves for key in leaf.path[:1]]
        if given is None or lacks_a_group(given, self.spaces.observation_space, used):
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
        found = list(marks) or [torch.zeros(self.size, dtype=torch.bool, device=self.device)]
        return reduce(torch.logical_or, found)


def _stacked(rows: list[Any], order: np.ndarray) -> Any:
    """Returns nested rows as one batch in this order, or None if there are none."""
    if not rows:
        return None
    if isinstance(rows[0], Mapping):
        return {key: _stacked([row[key] for row in rows], order) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(_stacked(list(parts), order) for parts in zip(*rows, strict=True))
    return torch.stack([torch.as_tensor(rows[index]) for index in order])


class Checks:
    """Checks shapes at once and values on the device, and notes for each slot what was wrong, to be read later.

    A `problem` ends the run, and a `fault` costs a step.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._device = device
        self._problems: dict[str, list[Tensor]] = defaultdict(list)
        self._faults: dict[str, list[Tensor]] = defaultdict(list)
        self._bounds: dict[str, list[Tensor]] = {}
        self._told_of_device = False

    def tensor(self, value: object, name: str, shape: Sequence[int] = ()) -> Tensor:
        """Returns a batch of `shape` on the device. It may still be the env's own buffer."""
        if not isinstance(value, Tensor):
            raise EnvFault(NO_TENSOR.format(name, type(value).__name__))
        if value.shape != (whole := (self._size, *shape)):
            if tuple(shape) not in ((), (1,)) or value.shape not in ((self._size,), (self._size, 1)):
                raise EnvFault(f"{name} has shape {tuple(value.shape)}, but should have {whole}.")
            value = value.reshape(whole)
        if value.device != self._device:
            if not self._told_of_device:
                log.warning(
                    f"{name} is on {value.device} and the learner on {self._device}, so each step is copied. "
                    "Make the env on the `device` that its factory is given."
                )
            self._told_of_device = True
            value = value.to(self._device)
        return value

    def leaf(self, leaf: Leaf, observations: object, rows: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns a leaf's values, fit for a network, and which slots had a faulty float. Only `rows` count."""
        name = leaf.name if rows is None else f"the final {leaf.name}"
        given = self.tensor(leaf.pick(observations), name, leaf.shape)
        values = given.to(hardware.dtype(leaf.dtype, self._device))
        if values.is_floating_point():
            faulty = self._faulty(leaf, values)
            return values.masked_fill(faulty, 0), self.fault(f"{name} is not finite.", self._slots(faulty, rows))
        if values.dtype != given.dtype:
            problem = f"{name} holds {given.dtype} values that do not fit its space's {leaf.dtype}."
            self.problem(problem, self._slots(values != given, rows))
        if leaf.sizes:  # one outside would end the process in a GPU's kernel
            first = np.reshape(leaf.starts, leaf.shape)
            inside = values.clamp(*self._limits(leaf, first, first + np.reshape(leaf.sizes, leaf.shape) - 1))
            self.problem(f"{name} lies outside its space.", self._slots(inside != values, rows))
            values = inside
        return values, None

    def problem(self, text: str, slots: Tensor) -> None:
        self._problems[text].append(slots)

    def fault(self, text: str, slots: Tensor) -> Tensor:
        self._faults[text].append(slots)
        return slots

    def take(self) -> list[str]:
        """Raises the first problem since the last call, or returns the faults. It waits for the device."""
        for problem in _found(self._problems):
            raise EnvFault(problem)
        return _found(self._faults)[:MOST_FAULTS]

    def _faulty(self, leaf: Leaf, values: Tensor) -> Tensor:
        """Does what `Leaf.faulty` does, with fewer kernels for the usual bounds."""
        if not leaf.may_be_infinite:
            return ~values.isfinite()
        if np.isneginf(leaf.low).all() and np.isposinf(leaf.high).all():
            return values.isnan()
        low, high = self._limits(leaf, leaf.low, leaf.high)
        return ~(values.isfinite() | (values == low) | (values == high))

    def _limits(self, leaf: Leaf, low: ArrayLike, high: ArrayLike) -> list[Tensor]:
        if leaf.key not in self._bounds:
            self._bounds[leaf.key] = [hardware.tensor(np.array(x, leaf.dtype), self._device) for x in (low, high)]
        return self._bounds[leaf.key]

    def _slots(self, entries: Tensor, rows: Tensor | None) -> Tensor:
        slots = entries.reshape(self._size, -1).any(1)
        return slots if rows is None else slots & rows


def _found(noted: dict[str, list[Tensor]]) -> list[str]:
    """Returns a line for each step at which something was noted, and forgets the notes."""
    lines = []
    for text, steps in noted.items():
        slots = torch.stack(steps).cpu().numpy()
        lines += [f"env {slot}: {text}" for slot in slots[slots.any(1)].argmax(1)]
    noted.clear()
    return lines


class _Noted(NamedTuple):
    """Holds the scores at one step, of the envs that go on too, since picking out the others would be a wait."""

    ended: Tensor  # [B]
    names: list[str]
    columns: Tensor  # [names, B]
    shared: dict[str, float]  # numbers that the env gave on the host, for all its episodes


class Scores:
    """Keeps each slot's return and length, and the numbers in the info as its episode ends, with their sums."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._returns = torch.zeros(size, dtype=hardware.dtype(np.float64, device), device=device)
        self._lengths = torch.zeros_like(self._returns)
        self._sums: dict[str, Tensor] = {}  # of the numbers that the info has for each env
        self._steps: list[_Noted] = []

    def add(self, reward: Tensor, ended: Tensor, info: Info) -> None:
        columns = {"return": self._returns.add_(reward), "length": self._lengths.add_(1)}
        shared = {}
        for name, value in _numbers(info, "info/"):
            if isinstance(value, Tensor) and value.device == ended.device and value.shape in ((), (1,), ended.shape):
                columns[name] = value.expand(ended.shape)
                if value.shape == ended.shape and (name in self._sums or len(self._sums) < MOST_SUMS):
                    self._sums[name] = self._sums.get(name, 0) + value.to(self._returns.dtype).nan_to_num()
            elif isinstance(value, int | float | np.number) or (getattr(value, "is_cpu", False) and not value.ndim):
                shared[name] = float(value)
        columns |= {f"{name}/sum": sums for name, sums in self._sums.items()}
        self._steps.append(_Noted(ended, list(columns), torch.stack(list(columns.values())), shared))
        for sums in (self._returns, self._lengths, *self._sums.values()):
            sums.masked_fill_(ended, 0)

    def take(self) -> dict[str, np.ndarray]:
        """Waits for the device, and returns the episodes that ended since the last call, as a rollout holds them."""
        steps, self._steps = self._steps, []
        ends = torch.stack([step.ended for step in steps]).nonzero()  # [K, 2], the step and the slot of each
        times, all_slots = ends.cpu().numpy().T.copy()
        if not (counts := Counter(times.tolist())):
            return {}
        by_step = ends[:, 1].split(list(counts.values()))
        picked = [steps[t].columns[:, slots] for t, slots in zip(counts, by_step, strict=True)]
        values = torch.cat([each.flatten() for each in picked]).cpu().split([each.numel() for each in picked])
        tables = []
        for (t, count), flat in zip(counts.items(), values, strict=True):
            table = dict(zip(steps[t].names, flat.view(-1, count).double().numpy(), strict=True))
            tables.append(table | {name: np.full(count, value) for name, value in steps[t].shared.items()})
        return {"step": times, "slot": all_slots, **join_episodes(tables)}


def _numbers(info: Info, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if str(key).startswith("_") or key in _NO_SCORES:
            continue
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
