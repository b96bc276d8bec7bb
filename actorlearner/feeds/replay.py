"""The feed of DQN: rollouts go into replay, and each earns a set number of sampled batches."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware
from actorlearner.config.schema import ReplayConfig
from actorlearner.errors import UsageError
from actorlearner.feeds.buffer import Buffer, frames_for, rows_for
from actorlearner.feeds.device import Mover
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import Leaf

_LEAST_ERROR = 1e-6


class Transitions(NamedTuple):
    obs: dict[str, Tensor]  # [N, ...]
    actions: Tensor  # [N, choices]
    rewards: Tensor  # [n, N]; the rows after a window's last are to be ignored
    last: Tensor  # [n, N], true at the window's last step
    terminated: Tensor  # [N], at that step
    next_obs: dict[str, Tensor]  # [N, ...], after that step
    weights: Tensor  # [N], that undo the bias of priorities
    errors: list[Tensor]  # the algorithm appends the size of each transition's error


def replay_bytes(leaves: Sequence[Leaf], transitions: int, length: int) -> int:
    total = 48 * (rows := rows_for(transitions, length))
    for leaf in leaves:
        size = int(np.prod(leaf.shape)) * leaf.dtype.itemsize
        total += (
            frames_for(transitions) * size // leaf.frames + 8 * leaf.frames * rows if leaf.frames > 1 else rows * size
        )
    return total


class ReplayFeed:
    def __init__(
        self,
        config: ReplayConfig,
        leaves: Sequence[Leaf],
        choices: int,
        shape: tuple[int, int],
        size: int,
        mover: Mover,
        seed: int,
    ) -> None:
        """`shape` is the [T, B] of a batch of rollouts, and `size` that of a sampled batch."""
        needed = replay_bytes(leaves, config.replay_size, shape[0]) * (1 + config.save_replay)
        memory = hardware.memory()
        if needed > memory:
            raise UsageError(
                f"a replay buffer of {config.replay_size:,} needs {needed / 1e9:,.1f} GB"
                f"{' with its copy for saving' * config.save_replay}, and this machine has {memory / 1e9:.1f} GB. "
                "Lower --replay-size."
            )
        self._config, self._size, self._mover, self._rng = config, size, mover, np.random.default_rng(seed)
        self.buffer = Buffer(leaves, choices, config.replay_size, *shape)
        self._entered, self._owed, self._top_priority, self._beta = 0, 0.0, 1.0, config.priority_beta

    def batch(self, rollout: Rollout, progress: float) -> Iterator[Transitions]:
        """Actors wait for credits while these are learned from, so the ratio holds however many there are."""
        config, steps = self._config, int(rollout.valid.sum())
        self.buffer.add(rollout, self._top_priority)
        self._entered += steps
        self._owed += config.updates_per_step * min(steps, max(0, self._entered - config.replay_start))
        self._beta = config.priority_beta + (1 - config.priority_beta) * progress
        due = int(self._owed + 1e-9) if self.buffer.transitions else 0
        self._owed -= due
        return self._samples(due)

    def _samples(self, count: int) -> Iterator[Transitions]:
        errors: list[Tensor] = []
        serials = []
        for _ in range(count):
            places = self.buffer.sample(self._size, self._rng)
            serials.append(self.buffer.serials[places])
            yield self._gather(places, errors)
        if self._config.prioritised and errors:  # all at once, since reading them makes a GPU catch up
            sizes = torch.cat(errors).cpu().numpy().astype(float)
            good = np.isfinite(sizes)
            priorities = (sizes[good] + _LEAST_ERROR) ** self._config.priority_alpha
            self.buffer.prioritise(np.concatenate(serials)[: len(good)][good], priorities)
            self._top_priority = float(priorities.max(initial=self._top_priority))

    def _gather(self, places: np.ndarray, errors: list[Tensor]) -> Transitions:
        buffer = self.buffer
        rows, lengths = buffer.window(places, self._config.n_step)
        priorities = buffer.tree.weights[places]
        weights = (priorities.min() / priorities) ** self._beta
        with self._mover.moving() as move:
            obs, next_obs = (
                {key: move(array) for key, array in buffer.observations(each).items()}
                for each in (places, buffer.successor[rows[-1]])
            )
            last = np.arange(1, len(rows) + 1)[:, None] == lengths
            steps = move(buffer.actions[places]), move(buffer.rewards[rows]), move(last)
            terminated = move(buffer.terminated[rows[-1]])
            return Transitions(obs, *steps, terminated, next_obs, move(weights.astype(np.float32)), errors)

    def metrics(self) -> dict[str, float]:
        beta = {"schedule/priority_beta": self._beta} if self._config.prioritised else {}
        return {"replay/transitions": self.buffer.transitions, **beta}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"rng": json.dumps(self._rng.bit_generator.state)}
        if self._config.save_replay:
            buffer = self.buffer
            filled = {
                name: a[: buffer.written] if a.shape[:1] == (buffer.capacity,) and not name.endswith(".pool") else a
                for name, a in buffer.arrays()
            }
            state |= {"entered": self._entered, "owed": self._owed, "top_priority": self._top_priority}
            state["buffer"] = {name: torch.from_numpy(array) for name, array in filled.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rng.bit_generator.state = json.loads(state["rng"])
        if "buffer" in state:
            self.buffer.restore({name: tensor.numpy() for name, tensor in state["buffer"].items()})
            self._entered, self._owed, self._top_priority = state["entered"], state["owed"], state["top_priority"]
