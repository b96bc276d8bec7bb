"""Turns what any adapter gives into checked transitions, and keeps the episodes' scores."""

import logging
import math
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.data.spaces import Spaces, mask_leaf
from actorlearner.data.spaces.actions import Actions
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.envs.adapters.adapter import Adapter, Closers
from actorlearner.envs.adapters.infos import Infos, InfoSums, any_has, entry, finals_of, number_columns
from actorlearner.envs.adapters.step_arrays import lists_rows
from actorlearner.envs.stalls import close_in_time
from actorlearner.errors import EnvFault

log = logging.getLogger(__name__)
Array = TypeVar("Array")  # NumPy's or torch's
Observations = dict[str, np.ndarray]
# An env that gives a NaN or an infinity this many times in a row is broken, not unlucky.
MOST_BAD_STEPS = 100
MOST_FAULTS = 10
_UNDECLARED = (
    "the vector env resets in the same step as an episode ends, but does not say so. "
    'Set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.SAME_STEP. '
    "If it is written in torch, give --env-backend tensor instead."
)
_EITHER_MODE = (
    "the vector env does not say when it resets, and pays for the step after an episode's end. If that is the next "
    'episode\'s first step, set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.SAME_STEP. If it only '
    "resets the env, set NEXT_STEP, and its reward is ignored."
)


@dataclass(slots=True)
class Step(Generic[Array]):
    """Holds one step. Its arrays may be the env's own buffers, which are good until the next `send`."""

    obs: dict[str, Array]  # [B, ...], to act on next
    reward: Array
    terminated: Array
    truncated: Array
    valid: Array
    # The final observations [K, ...] of the slots [K] that were truncated and not terminated. A tensor env names no
    # slots, and gives a row for each.
    final_obs: dict[str, Array] | None = None
    final_slots: np.ndarray | None = None
    infos: Infos = field(default_factory=dict)  # as the adapter gave them


class EnvBatch:
    """Offers B env slots behind `reset`, `send` and `recv`, whatever the back end and its autoreset mode."""

    def __init__(self, adapter: Adapter, spaces: Spaces, closers: Closers, terminal_on_life_loss: bool) -> None:
        adapter.allocate(stored_leaves(spaces))
        self.adapter = adapter
        self.spaces = spaces  # final only after `reset`, which shows whether the info has masks
        self.size = adapter.size
        self.first_slot = 0  # of this batch within its actor, for messages
        self.episodes: dict[str, np.ndarray] = {}  # those that the last step ended
        self.faults: list[str] = []  # the caller takes them
        self._closers = closers
        self._terminal_on_life_loss = terminal_on_life_loss
        self._has_fillers = adapter.description.autoreset_mode is AutoresetMode.NEXT_STEP
        self._told_of_infinity = False
        self._lives: np.ndarray | None = None
        self._bad_streak = np.zeros(self.size, int)
        self._had_bad_observation = np.zeros(self.size, bool)
        self._is_troubled = False  # whether the last step had a faulty number

    def reset(self, seed: int, options: dict[str, object] | None = None) -> Observations:
        """Resets every env, and gives env i the seed `seed + i`."""
        self.adapter.first_env = self.first_slot
        self._filler = np.zeros(self.size, bool)  # the slots whose next step only resets them
        self._returns = np.zeros(self.size)
        self._lengths = np.zeros(self.size)
        self._sums = InfoSums(self.size)
        self._infos = infos = self.adapter.reset(list(range(seed, seed + self.size)), [options] * self.size)
        if self.spaces.mask is None and any_has(infos, MASK):
            self.spaces = self.spaces.with_mask("info")
        obs = self._observations(infos)
        self._had_bad_observation = self._clean(obs, np.arange(self.size))
        self._is_troubled = True  # until a step has shown otherwise
        self._check_choices(obs)
        return obs

    def send(self, actions: object) -> None:
        """Starts a step, with actions as `Actions.for_env` gives them."""
        self.adapter.send(actions)

    def recv(self) -> Step[np.ndarray]:
        """Finishes the step."""
        infos, arrays = self.adapter.recv(), self.adapter.arrays
        step = Step({}, arrays.rewards.copy(), arrays.terminated.copy(), arrays.truncated.copy(), ~self._filler)
        ended = step.terminated | step.truncated
        slots = ended.nonzero()[0]
        cut = (step.truncated > step.terminated).nonzero()[0] if len(slots) else slots
        if self._has_fillers and (len(slots) or self.episodes):
            self._pass_fillers(step, ended)
        step.obs = self._observations(infos)
        step.infos = self._infos = infos
        if len(cut):
            step.final_obs = self._final_observations(infos, step.obs, cut)
            step.final_slots = cut
        self._score(step, ended, slots, infos)
        self._leave_out_bad_numbers(step, ended, cut)
        self._check_choices(step.obs)
        if step.final_obs:
            self._check_inside(step.final_obs, cut, "the final ")
        if self._terminal_on_life_loss:
            self._end_at_lost_lives(step, ended, infos)
        return step

    def take(self) -> tuple[dict[str, np.ndarray], list[str]]:
        """Returns the episodes that no step has shown, which are none, and the first faults since the last call."""
        faults = self.faults[:MOST_FAULTS]
        self.faults.clear()
        return {}, faults

    def info_so_far(self, slot: int) -> dict[str, float]:
        """Returns the last numbers and the sums of an episode that is given up before its end, as `episodes` would."""
        rows = np.array([slot])
        columns = number_columns(self._infos, rows, self.size, "info/") | self._sums.take(rows)
        return {name: float(column[0]) for name, column in columns.items()}

    def close(self) -> None:
        """Closes the envs within a deadline, and shows any error."""
        close_in_time(self._closers)

    def random_actions(self, obs: Observations, rng: np.random.Generator) -> object:
        """Returns a legal action for each env."""
        return self.spaces.actions.for_env(self.spaces.actions.random(self.size, obs.get(MASK), rng))

    def _pass_fillers(self, step: Step, ended: np.ndarray) -> None:
        """Ignores the steps that follow an episode's end, and notices an env whose steps there are real."""
        if np.count_nonzero(self.adapter.arrays.has_final) or np.count_nonzero(ended & self._filler):
            raise EnvFault(_UNDECLARED)
        if np.count_nonzero(step.reward[self._filler]):
            if not self.adapter.description.declares_mode:
                raise EnvFault(_EITHER_MODE)
            step.reward[self._filler] = 0
        self._filler = ended

    def _observations(self, infos: Infos) -> Observations:
        obs, source = dict(self.adapter.arrays.observations.arrays), self.spaces.mask
        if source == "method":
            obs[MASK] = np.asarray(self.adapter.ask("action_masks", None, self.spaces.actions))
        elif source == "info":
            obs[MASK] = masks_in(infos, self.spaces.actions, ~self._filler)
        elif source is None:
            if any_has(infos, MASK):
                raise EnvFault(f"step's info has an {MASK}, but reset's has none. Give it in both.")
            return obs
        if self._has_fillers:  # after an episode's last step no action matters, and none need be legal
            obs[MASK] = obs[MASK] | (self._filler & self.spaces.actions.nothing_legal(obs[MASK]))[:, None]
        return obs

    def _final_observations(self, infos: Infos, obs: Observations, cut: np.ndarray) -> Observations:
        arrays = self.adapter.arrays
        if self._has_fillers:
            return {key: array[cut] for key, array in obs.items()}
        if not arrays.has_final[cut].all():
            raise EnvFault('a vector env in SAME_STEP mode must give info["final_obs"] when it truncates an episode.')
        final = {key: array[cut] for key, array in arrays.final_observations.arrays.items()}
        if self.spaces.mask in ("info", "method"):
            given = finals_of(infos) if any_has(infos, "final_info") else {}
            final[MASK] = masks_in(given, self.spaces.actions, np.zeros(self.size, bool))[cut]
        return final

    def _score(self, step: Step, ended: np.ndarray, slots: np.ndarray, infos: Infos) -> None:
        self._returns += step.reward
        self._lengths += step.valid
        self.episodes = {}
        if any(infos):
            self._sums.add(infos, step.valid, ended)
        if len(slots):
            self.episodes = {"slot": slots + self.first_slot, "return": self._returns[slots]}
            self.episodes["length"] = self._lengths[slots]
            if any(infos):
                self.episodes |= number_columns(finals_of(infos), slots, self.size, "info/")
            self.episodes |= self._sums.take(slots)
            self._returns[slots] = self._lengths[slots] = 0

    def fault(self, slot: int, problem: object) -> EnvFault:
        return EnvFault(f"env {self.first_slot + slot}: {problem}")

    def _leave_out_bad_numbers(self, step: Step, ended: np.ndarray, cut: np.ndarray) -> None:
        """Marks as invalid each step from or to an observation with a faulty number, or with such a reward."""
        finals = step.final_obs or {}
        if not self._is_troubled and _all_finite(step.reward, *step.obs.values(), *finals.values()):
            return
        bad, everyone = self._had_bad_observation, np.arange(self.size)
        self._had_bad_observation = self._clean(step.obs, everyone)
        bad |= (self._had_bad_observation > ended) | self._clean({"": step.reward}, everyone) | self._clean(finals, cut)
        self._is_troubled = bool(np.count_nonzero(bad | self._had_bad_observation))
        if not self._is_troubled:
            self._bad_streak.fill(0)
            return
        step.valid &= ~bad
        self._bad_streak = (self._bad_streak + 1) * ~step.valid
        if self._bad_streak.max() >= MOST_BAD_STEPS:
            raise EnvFault(f"{self._last_fault} It has done so for {MOST_BAD_STEPS} steps in a row.")

    def _clean(self, arrays: Observations, slots: np.ndarray) -> np.ndarray:
        """Zeroes and reports NaN, and infinities that the space forbids. Returns which slots had any."""
        bad = np.zeros(self.size, bool)
        for key, array in arrays.items():
            if array.dtype.kind != "f" or np.isfinite(array).all():
                continue
            leaf = next((leaf for leaf in self.spaces.leaves if leaf.key == key), None)
            faulty = leaf.faulty(array) if leaf else ~np.isfinite(array)
            if (
                leaf
                and not self._told_of_infinity
                and (np.isinf(array) & np.isinf(leaf.low) & np.isinf(leaf.high)).any()
            ):
                self._told_of_infinity = True  # such bounds are often declared with no thought of infinite readings
                log.warning(f"{leaf.name} holds an infinity. Its space has no bounds, so that is taken for a reading.")
            if faulty.any():
                rows = np.flatnonzero(faulty.reshape(len(array), -1).any(axis=1))
                problem = f"{leaf.name if leaf else 'reward'} holds {array[faulty][0]}."
                self._last_fault = str(self.fault(slots[rows[0]], problem))
                self.faults.append(self._last_fault)
                array[faulty] = 0
                bad[slots[rows]] = True
        return bad

    def _check_inside(self, obs: Observations, slots: np.ndarray | range, which: str = "") -> None:
        for leaf in self.spaces.leaves:
            if leaf.sizes and (outside := leaf.outside(obs[leaf.key])).any():
                row = int(outside.argmax())
                problem = f"{which}{leaf.name} is {obs[leaf.key][row]}, which lies outside its space."
                raise self.fault(slots[row], problem)

    def _check_choices(self, obs: Observations) -> None:
        self._check_inside(obs, range(self.size))
        if MASK in obs and (empty := self.spaces.actions.nothing_legal(obs[MASK])).any():
            raise self.fault(int(empty.argmax()), "the action mask allows nothing. End the episode, or allow a no-op.")

    def _end_at_lost_lives(self, step: Step, ended: np.ndarray, infos: Infos) -> None:
        lives = np.array(entry(infos, "lives", self.size), float)
        playing = step.valid & ~ended
        if np.isnan(lives[playing]).any():
            raise EnvFault("--terminal-on-life-loss needs `lives` in the env's info.")
        if self._lives is not None:
            step.terminated |= (lives < self._lives) & playing
        self._lives = np.where(ended, 0, lives)


def _all_finite(*arrays: np.ndarray) -> bool:
    """Returns quickly whether all values are finite. Numbers whose squares overflow count as infinite."""
    for array in arrays:
        if array.dtype.kind == "f" and not math.isfinite(np.vdot(flat := array.ravel("K"), flat)):
            return False
    return True


def stored_leaves(spaces: Spaces) -> list[Leaf]:
    """Returns the parts of an observation that an adapter is to store for training."""
    if spaces.mask != "observation":
        return spaces.leaves
    return [*spaces.leaves, mask_leaf(spaces)]


def masks_in(infos: Infos, actions: Actions, required: np.ndarray) -> np.ndarray:
    """Returns each env's mask from its info. An env that has none may do anything, unless one is `required` of it."""
    given = entry(infos, MASK, len(required))
    if not lists_rows(given):
        return actions.flat_mask(given, required.shape)
    masks = np.ones((len(required), actions.logits), bool)
    for row, mask in enumerate(given):
        if mask is not None:
            masks[row] = actions.flat_mask(mask)
        elif required[row]:
            raise EnvFault(f"the info has no {MASK}, though it had one after reset.")
    return masks
