"""The feed of off-policy algorithms: rollouts go into replay, and each earns a set number of sampled batches."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actorlearner import hardware, returns
from actorlearner.config.schema import Config, ReplayConfig
from actorlearner.errors import UsageError
from actorlearner.feeds.buffer import Buffer, frames_for, rows_for
from actorlearner.feeds.device import DeviceMover
from actorlearner.feeds.queue import QueueFeed
from actorlearner.feeds.rewards import RewardScaler
from actorlearner.rollout import Rollout, RolloutSpec

_LEAST_ERROR = 1e-6
_DRAWN_AT_ONCE = 64  # minibatches


class _Transitions(NamedTuple):
    obs: dict[str, Tensor]  # [N, ...]
    actions: Any  # [N, n]; a dict of "discrete" and "continuous" where the action has both
    rewards: Tensor  # [n, N]; the rows after a window's last are to be ignored
    last: Tensor  # [n, N], true at the window's last step
    terminated: Tensor  # [N], at that step
    next_obs: dict[str, Tensor]  # [N, ...], after that step
    weights: Tensor  # [N], that undo the bias of priorities
    errors: list[Tensor]  # the algorithm appends the size of each transition's error


class Transitions(_Transitions):
    """Holds N sampled windows of up to n steps. `fields` has every replayed field of their first steps, as stored."""

    fields: dict[str, Tensor]

    @property
    def reward(self) -> Tensor:
        """Returns the reward of each window's first step, [N]."""
        return self.rewards[0]

    def targets(self, next_values: Tensor, gamma: float) -> Tensor:
        """Returns the n-step targets, [N], given the values of `next_obs`."""
        steps = {"rewards": self.rewards, "bootstrap_values": next_values.expand_as(self.rewards)}
        ends = {"terminated": self.last & self.terminated, "truncated": self.last}
        return returns.n_step_targets(**steps, **ends, gamma=gamma, n=len(self.rewards))[0]


class Samples(Iterator[Transitions]):
    """Yields the minibatches that a batch of rollouts has earned, each of `size` transitions."""

    def __init__(self, draw: Callable[[int], Iterator[Transitions]], size: int) -> None:
        self.size = size
        self._draw = draw
        self._one_by_one = draw(1)

    def __next__(self) -> Transitions:
        return next(self._one_by_one)

    def joined(self, most: int) -> Iterator[Transitions]:
        """Yields the same minibatches instead, but up to `most` of them end to end, which takes less time."""
        return self._draw(most)


def replay_bytes(spec: RolloutSpec, transitions: int) -> int:
    rows = rows_for(transitions, spec.length)
    total = rows * (32 + sum(int(np.prod(each.shape)) * each.dtype.itemsize for each in spec.arrays if each.replayed))
    for leaf in spec.leaves:
        size = int(np.prod(leaf.shape)) * leaf.dtype.itemsize
        total += (
            frames_for(transitions) * size // leaf.frames + 8 * leaf.frames * rows if leaf.frames > 1 else rows * size
        )
    return total


class ReplayFeed(QueueFeed):
    """Stores rewards raw, and scales them as they are sampled, so that old and new ones are on one scale."""

    options = tuple(entry.name for entry in fields(ReplayConfig))
    speed_advice = "lower --updates-per-step"

    def __init__(self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int) -> None:
        super().__init__(config, spec, mover, rewards, seed)
        self._config = replay = config.replay
        needed = replay_bytes(spec, replay.replay_size) * (1 + replay.save_replay)
        memory = hardware.memory()
        if needed > memory:
            raise UsageError(
                f"a replay buffer of {replay.replay_size:,} needs {needed / 1e9:,.1f} GB"
                f"{' with its copy for saving' * replay.save_replay}, and this machine has {memory / 1e9:.1f} GB. "
                "Lower --replay-size."
            )
        self.buffer = Buffer(spec, replay.replay_size)
        self._size = config.algorithm.minibatch_size or 1
        self._kinds = list(spec.actions.layout())
        self._rng = np.random.default_rng(seed)
        self._entered = 0
        self._owed = 0.0
        self._top_priority = 1.0
        self._beta = replay.priority_beta

    @staticmethod
    def problems(config: Config) -> Iterator[str]:
        actor, replay = config.actor, config.replay
        if config.policy.core != "none":
            yield "replay holds single transitions, so it takes no --core: use --transforms stack=4, or another --algo."
        if config.cluster.learners > 1:
            yield "replay has one buffer and one learner: drop --learners, and add --actors."
        if config.algorithm.minibatch_size is None:
            yield "replay needs a --minibatch-size."
        rows = actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts
        if replay.replay_size < max(replay.replay_start, 2 * rows):
            yield (
                f"--replay-size ({replay.replay_size}) must hold --replay-start ({replay.replay_start}) and two "
                f"batches of rollouts ({2 * rows})."
            )

    @staticmethod
    def notices(config: Config) -> Iterator[str]:
        if config.run.steps <= config.replay.replay_start:
            yield f"nothing will be learned: --steps ends before --replay-start ({config.replay.replay_start:,})"

    def batch(self, rollout: Rollout, progress: float) -> Samples:
        """Returns the samples that a batch has earned. Actors wait meanwhile, so the ratio holds for any number."""
        self.rewards.observe(rollout)
        config, steps = self._config, int(rollout.valid.sum())
        self.buffer.add(rollout, self._top_priority)
        self._entered += steps
        self._owed += config.updates_per_step * min(steps, max(0, self._entered - config.replay_start))
        self._beta = config.priority_beta + (1 - config.priority_beta) * progress
        due = int(self._owed + 1e-9) if self.buffer.transitions else 0
        self._owed -= due
        return Samples(partial(self._samples, due), self._size)

    def _samples(self, count: int, together: int) -> Iterator[Transitions]:
        errors: list[Tensor] = []
        serials = []
        for first in range(0, count, _DRAWN_AT_ONCE):
            drawn = self.buffer.sample(
                (min(_DRAWN_AT_ONCE, count - first), self._size), self._rng, self._config.prioritised
            )
            serials.append(self.buffer.serials[drawn.ravel()])
            for start in range(0, len(drawn), together):
                yield self._gather(drawn[start : start + together], errors)
        if self._config.prioritised and errors:  # all at once, since reading them makes a GPU catch up
            sizes = torch.cat(errors).cpu().numpy().astype(float)
            good = np.isfinite(sizes)
            priorities = (sizes[good] + _LEAST_ERROR) ** self._config.priority_alpha
            self.buffer.prioritise(np.concatenate(serials)[: len(good)][good], priorities)
            self._top_priority = float(priorities.max(initial=self._top_priority))

    def _gather(self, drawn: np.ndarray, errors: list[Tensor]) -> Transitions:
        """Returns the minibatches at the places `drawn` [minibatches, N], end to end."""
        buffer, places = self.buffer, drawn.ravel()
        rows, lengths = buffer.window(places, self._config.n_step)
        weights = np.ones(len(places), np.float32)
        if self._config.prioritised:
            priorities = buffer.tree.weights[drawn]
            weights[:] = (priorities.min(1, keepdims=True) / priorities).ravel() ** self._beta
        with self.mover.moving() as move:
            obs, next_obs = (
                {key: move(array) for key, array in buffer.observations(each).items()}
                for each in (places, buffer.successor[rows[-1]])
            )
            last = np.arange(1, len(rows) + 1)[:, None] == lengths
            first = {name: move(array[places]) for name, array in buffer.steps.items()}
            actions = {kind: first[f"actions/{kind}"] for kind in self._kinds}
            transitions = Transitions(
                obs=obs,
                actions=actions if len(actions) > 1 else actions[self._kinds[0]],
                rewards=move(self.rewards.scaled(buffer.steps["reward"][rows])),
                last=move(last),
                terminated=move(buffer.steps["terminated"][rows[-1]]),
                next_obs=next_obs,
                weights=move(weights),
                errors=errors,
            )
        transitions.fields = first
        return transitions

    def updates(self, batches: int, gradient_steps: int) -> int:
        return gradient_steps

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
            self._entered = state["entered"]
            self._owed = state["owed"]
            self._top_priority = state["top_priority"]
