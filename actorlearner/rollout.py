"""The data contract between actors and learners. A batch is a rollout with more columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# NumPy arrays from an actor; tensors once a feed has moved them to the learner's device.
Array = Any
POLICY = "main"

_TIME_MAJOR = ("obs", "actions", "log_prob", "reward", "terminated", "truncated", "valid", "extras")
_BY_SLOT = ("state", "slots")
_SPARSE = ("final_obs", "final_state", "final_index")
ARRAY_FIELDS = _TIME_MAJOR + _BY_SLOT + _SPARSE


@dataclass
class Rollout:
    """T steps of B slots. Step t goes from obs[t] to obs[t + 1], unless it ends an episode."""

    obs: dict[str, Array]  # [T + 1, B, ...], by leaf
    actions: dict[str, Array]  # [T, B, n]: "discrete", "continuous" or both
    log_prob: Array  # [T, B], of the behaviour policy
    reward: Array  # [T, B], raw
    terminated: Array  # [T, B]
    truncated: Array  # [T, B]
    valid: Array  # [T, B]; false where the row is no transition: an autoreset filler, or one that held a NaN
    state: Array  # [B, S], the recurrent state before step 0
    slots: Array  # [B], which of the learner's envs each column is
    # One entry for each step that was truncated and not terminated.
    final_obs: dict[str, Array]  # [K, ...]
    final_state: Array  # [K, S], the recurrent state that meets the final observation
    final_index: Array  # [K, 2]: step and column
    extras: dict[str, Array] = field(default_factory=dict)  # [T, B, ...], for an algorithm that needs more
    # The episodes that ended, in order: "step", "slot", "return", "length" and "info/<key>" (NaN where absent).
    episodes: dict[str, np.ndarray] = field(default_factory=dict)
    version: int = 0  # batches that the acting policy had learned from
    policy: str = POLICY
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    faults: list[str] = field(default_factory=list)  # what the envs gave that had to be left out

    @property
    def resets(self) -> Array:
        """[T, B]: whether the recurrent state is cleared after this step."""
        return self.terminated | self.truncated | ~self.valid

    @property
    def counted(self) -> Array:
        """[T, B]: the steps that this rank learns from. Ranks that hold the same rollout each have a share."""
        return self.valid & self.extras["share"] if "share" in self.extras else self.valid

    def map(self, change: Callable[[Array], Array], names: Sequence[str] = ARRAY_FIELDS) -> "Rollout":
        return replace(self, **{name: _each(change, getattr(self, name)) for name in names})

    def head(self, length: int) -> "Rollout":
        """The first steps, of a rollout whose later ones were never taken."""
        short = self.map(lambda array: array[:length], _TIME_MAJOR)
        return replace(short, obs={key: array[: length + 1] for key, array in self.obs.items()})

    def columns(self, start: int, stop: int) -> "Rollout":
        inside = (self.final_index[:, 1] >= start) & (self.final_index[:, 1] < stop)
        part = self.map(lambda array: array[:, start:stop], _TIME_MAJOR).map(lambda array: array[start:stop], _BY_SLOT)
        part = part.map(lambda array: array[inside], _SPARSE)
        return replace(part, final_index=part.final_index - [0, start], episodes={})


def stack(rollouts: Sequence[Rollout]) -> Rollout:
    """Rollouts of one length, side by side."""
    if len(rollouts) == 1:
        return rollouts[0]
    starts = np.cumsum([0] + [len(rollout.slots) for rollout in rollouts])
    shifted = [
        replace(r, final_index=r.final_index + np.array([0, start])) for r, start in zip(rollouts, starts, strict=False)
    ]
    arrays = {name: join([getattr(r, name) for r in shifted], int(name in _TIME_MAJOR)) for name in ARRAY_FIELDS}
    return Rollout(
        **arrays,
        episodes=join_episodes([rollout.episodes for rollout in rollouts]),
        version=min(rollout.version for rollout in rollouts),
        env_seconds=sum(rollout.env_seconds for rollout in rollouts),
        inference_seconds=sum(rollout.inference_seconds for rollout in rollouts),
        faults=[fault for rollout in rollouts for fault in rollout.faults],
    )


def join(parts: Sequence[Any], axis: int = 0) -> Any:
    """Concatenates arrays, or dicts of them."""
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts], axis) for key in parts[0]}
    return np.concatenate(parts, axis)


def join_episodes(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    parts = [part for part in parts if part]
    keys = dict.fromkeys(key for part in parts for key in part)
    return {
        key: np.concatenate([part[key] if key in part else np.full(len(part["return"]), np.nan) for part in parts])
        for key in keys
    }


def _each(change: Callable[[Array], Array], value: Any) -> Any:
    return {key: change(array) for key, array in value.items()} if isinstance(value, dict) else change(value)
