"""B env slots behind one interface, whatever the back end and its autoreset rule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actorlearner.errors import EnvFault
from actorlearner.spaces import Spaces
from actorlearner.spaces.observations import MASK

Observations = dict[str, np.ndarray]
LATE_MASK = f"step's info has an {MASK}, but reset's has none. Give it in both."
# An env that gives a NaN or an infinity this many times in a row is broken, not unlucky.
MOST_BAD_STEPS = 100


@dataclass(slots=True)
class Step:
    obs: Observations  # [B, ...], to act on next; good until the next `send`
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    # [K, ...], for the slots that were truncated and not terminated, in order.
    final_obs: Observations | None = None
    # For the slots whose episode ended, in order. NaN where an env lacks the key.
    final_info: dict[str, np.ndarray] = field(default_factory=dict)
    lives: np.ndarray | None = None


class EnvBatch(ABC):
    """Adapters step the envs. This class checks what they give, and keeps the episodes' scores."""

    spaces: Spaces  # known after `reset`, since only an env that has been reset shows whether it has masks

    def __init__(self, size: int) -> None:
        self.size = size
        self.first_slot = 0  # of this batch within its actor, for messages
        self.terminal_on_life_loss = False
        self.on_progress: Callable[[], None] = lambda: None
        self.episodes: dict[str, np.ndarray] = {}  # those that the last step ended
        self.faults: list[str] = []  # the caller takes them
        self._returns, self._lengths = np.zeros(size), np.zeros(size)
        self._lives: np.ndarray | None = None
        self._bad_streak: np.ndarray | None = None
        self._acted_blind: np.ndarray | None = None

    @abstractmethod
    def _reset(self, seed: int) -> Observations: ...

    @abstractmethod
    def send(self, actions: Any) -> None:
        """Starts a step, with actions as `Actions.for_env` gives them."""

    @abstractmethod
    def _recv(self) -> Step: ...

    @abstractmethod
    def close(self) -> None: ...

    def reset(self, seed: int) -> Observations:
        """Env i gets the seed `seed + i`."""
        obs = self._reset(seed)
        self._acted_blind = self._clean(obs, np.arange(self.size))
        self._check_choices(obs)
        return obs

    def recv(self) -> Step:
        step = self._recv()
        ended = step.terminated | step.truncated
        self._score(step, ended)
        self._leave_out_bad_numbers(step, ended)
        self._check_choices(step.obs)
        if step.final_obs:
            self._check_inside(step.final_obs, np.flatnonzero(step.truncated & ~step.terminated), "the final ")
        if self.terminal_on_life_loss:
            self._end_at_lost_lives(step, ended)
        return step

    def fault(self, slot: int, problem: object) -> EnvFault:
        return EnvFault(f"env {self.first_slot + slot}: {problem}")

    def _score(self, step: Step, ended: np.ndarray) -> None:
        self._returns += step.reward
        self._lengths += step.valid
        slots = ended.nonzero()[0]
        self.episodes = {}
        if len(slots):
            self.episodes = {
                "slot": slots + self.first_slot,
                "return": self._returns[slots],
                "length": self._lengths[slots],
            }
            self.episodes |= {f"info/{key}": values for key, values in step.final_info.items()}
            self._returns[slots] = self._lengths[slots] = 0

    def _leave_out_bad_numbers(self, step: Step, ended: np.ndarray) -> None:
        """A step from or to an observation with a NaN or an infinity, or with such a reward, is no transition."""
        if self._acted_blind is None and not step.final_obs and _all_finite(step.reward, *step.obs.values()):
            self._bad_streak = None
            return
        blind, everyone = self._acted_blind, np.arange(self.size)
        self._acted_blind = self._clean(step.obs, everyone)
        found = [
            blind,
            None if self._acted_blind is None else self._acted_blind & ~ended,
            self._clean({"": step.reward}, everyone),
            step.final_obs and self._clean(step.final_obs, np.flatnonzero(step.truncated & ~step.terminated)),
        ]
        if all(bad is None for bad in found):
            self._bad_streak = None
            return
        bad = np.any([bad for bad in found if isinstance(bad, np.ndarray)], axis=0)
        step.valid = step.valid & ~bad
        streak = self._bad_streak = (1 + (0 if self._bad_streak is None else self._bad_streak)) * (bad | ~step.valid)
        if streak.max() >= MOST_BAD_STEPS:
            raise EnvFault(f"{self._last_fault} It has done so for {MOST_BAD_STEPS} steps in a row.")

    def _clean(self, arrays: Observations, slots: np.ndarray) -> np.ndarray | None:
        """Zeroes and reports non-finite values. Returns which of all the slots had any, or None."""
        bad = None
        for key, array in arrays.items():
            if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
                rows = np.flatnonzero(~finite.reshape(len(array), -1).all(axis=1))
                name = next((leaf.name for leaf in self.spaces.leaves if leaf.key == key), "reward")
                self._last_fault = str(self.fault(slots[rows[0]], f"{name} holds {array[~finite][0]}."))
                self.faults.append(self._last_fault)
                arrays[key][~finite] = 0
                bad = np.zeros(self.size, bool) if bad is None else bad
                bad[slots[rows]] = True
        return bad

    def _check_inside(self, obs: Observations, slots: Any, which: str = "") -> None:
        for leaf in self.spaces.leaves:
            if leaf.sizes and (outside := leaf.outside(obs[leaf.key])).any():
                row = int(outside.argmax())
                problem = f"{which}{leaf.name} is {obs[leaf.key][row]}, which lies outside its space."
                raise self.fault(slots[row], problem)

    def _check_choices(self, obs: Observations) -> None:
        self._check_inside(obs, range(self.size))
        if MASK in obs and (empty := self.spaces.actions.nothing_legal(obs[MASK])).any():
            raise self.fault(int(empty.argmax()), "the action mask allows nothing. End the episode, or allow a no-op.")

    def _end_at_lost_lives(self, step: Step, ended: np.ndarray) -> None:
        if step.lives is None:
            raise EnvFault("--terminal-on-life-loss needs `lives` in the env's info.")
        if self._lives is not None:
            step.terminated = step.terminated | ((step.lives < self._lives) & step.valid & ~ended)
        self._lives = np.where(ended, 0, step.lives)


def _all_finite(*arrays: np.ndarray) -> bool:
    """A quick look, which takes numbers whose squares overflow for infinite."""
    for array in arrays:
        if array.dtype.kind == "f" and not math.isfinite(np.vdot(flat := array.ravel("K"), flat)):
            return False
    return True


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The numeric entries of one env's info, nested ones too."""
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) or (
            getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "biuf"
        ):
            found[f"{prefix}{key}"] = float(value)
    return found


def columns_of(infos: list[dict[str, float]]) -> dict[str, np.ndarray]:
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: np.array([info.get(key, np.nan) for info in infos]) for key in keys}
