"""Feeds off-policy algorithms: rollouts go into a buffer, and each earns a set number of a sampler's minibatches.

Every rank stores the rollouts of all ranks. They therefore owe the same updates, and rank 0's checkpoint is whole.
"""

import json
import socket
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from functools import partial

import numpy as np
import torch

from actorlearner.algorithms.feeds.base import Feed, FeedState
from actorlearner.algorithms.feeds.buffer import MOST_ROWS, Buffer, buffer_bytes
from actorlearner.algorithms.feeds.device import DeviceMover
from actorlearner.algorithms.feeds.hindsight import GOAL_REWARD, Hindsight
from actorlearner.algorithms.feeds.priorities import Priorities
from actorlearner.algorithms.feeds.rewards import RewardScaler
from actorlearner.algorithms.feeds.sampler import TransitionSampler
from actorlearner.algorithms.feeds.samples import Samples
from actorlearner.algorithms.feeds.sequence_sampler import SequenceSampler
from actorlearner.algorithms.group import Group
from actorlearner.config import loading
from actorlearner.config.schema import Config, ReplayConfig, starts_trained
from actorlearner.data.rollout import AXES, Rollout, RolloutSpec
from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs.goals import GoalRules
from actorlearner.envs.measures import for_training
from actorlearner.errors import UsageError
from actorlearner.processes import hardware


class ReplayFeed(Feed[Samples]):
    """Feeds an algorithm with minibatches from a replay buffer.

    It stores rewards raw, and scales them as they are sampled, so that old and new ones are on one scale.
    """

    options = tuple(entry.name for entry in fields(ReplayConfig))
    longest_horizon = 100
    speed_advice = "lower --updates-per-step"

    def __init__(
        self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int, group: Group
    ) -> None:
        super().__init__(config, spec, mover, rewards, seed, group)
        replay = config.replay
        self._config = replay
        self._group = group
        self._rank_data = config.cluster.rank_data
        spec = for_training(spec, config)
        if replay.hindsight:
            spec = replace(spec, outcomes=(*spec.outcomes, GOAL_REWARD))
        self._spec = spec
        loading.refuse(list(_size_problems(config, spec.length * spec.width)))  # a game has several slots for each env
        _require_memory(spec, config, group)
        self.buffer = Buffer(spec, replay.replay_size, replay.prioritised, replay.hindsight)
        self._rng = np.random.default_rng(seed)
        self._priorities = Priorities(replay, group)
        self._hindsight = Hindsight(config, spec, _goal_rules(config, group), self._rng) if replay.hindsight else None
        read = self._hindsight.read if self._hindsight else Buffer.read
        size = config.algorithm.minibatch_size or 1
        shared = size, replay.n_step, read, self._priorities, rewards, mover, self._rng
        if spec.state_size:
            self._sampler: TransitionSampler = SequenceSampler(*shared, min(spec.length, size), replay.burn_in)
        else:
            self._sampler = TransitionSampler(*shared)
        self._entered = 0
        self._owed = 0.0
        self._start = replay.replay_start  # the transitions after which updates are owed
        self._is_trained = starts_trained(config.options())  # or it comes from a checkpoint
        self._has_unit = bool(config.run.warm_start)  # whether values have been learned in some unit of reward
        self._refills = False  # whether the run was resumed without its buffer, and has not learned since
        self._resumed_at: float | None = None  # the progress at that time

    @staticmethod
    def default_options(options: Mapping[str, object]) -> dict[str, object]:
        # Longer targets would value the real goals by old, failing play, and only the new goals by the best action.
        goals = {"normalise_rewards": False, "n_step": 1} if options["hindsight"] else {}
        # Short targets take too long to settle under a long horizon. Hindsight's horizons are short.
        discount = {"gamma": None if options["hindsight"] else 0.99} if options["gamma"] in (None, 0.99) else {}
        return {"novelty": 0.0, **goals, **discount}

    @staticmethod
    def problems(config: Config) -> Iterator[str]:
        actor = config.actor
        replay = config.replay
        if replay.hindsight and config.policy.core != "none":
            yield (
                "--hindsight changes a step's goal, while the stored states of a --core remember the real one: "
                "drop one of the two. For a short memory, use --transforms stack=4."
            )
        if config.algorithm.minibatch_size is None:
            yield "replay needs a --minibatch-size."
        if replay.hindsight and config.algorithm.normalise_rewards:
            yield (
                "--normalise-rewards goes by the real returns, which may all be zero while those of --hindsight are "
                "not: give --no-normalise-rewards."
            )
        yield from _size_problems(config, actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts)

    @staticmethod
    def notices(config: Config) -> Iterator[str]:
        if config.run.steps <= config.replay.replay_start:
            yield f"nothing will be learned: --steps ends before --replay-start ({config.replay.replay_start:,})"

    def batch(self, rollout: Rollout, progress: float) -> Samples:
        """Returns the samples that a batch has earned. Actors wait meanwhile, so the ratio holds for any number."""
        rollout = rollout.map(as_array)  # the buffer is on the host
        self.rewards.observe(rollout)
        steps = 0
        for each in self._of_all_ranks(rollout):
            self.store(each)
            steps += int(np.count_nonzero(each.valid))
        if self._refills:
            self._shorten_refill(progress)
        self._entered += steps
        self._owed += self._config.updates_per_step * min(steps, max(0, self._entered - self._start))
        self._priorities.anneal(progress)
        due = int(self._owed + 1e-9) if self.buffer.transitions else 0
        self._owed -= due
        return Samples(partial(self._sampler.draw, self.buffer, due), self._sampler.size)

    def store(self, rollout: Rollout) -> None:
        """Adds a rollout of host arrays to the buffer, whatever its source. That alone earns no updates."""
        if hindsight := self._hindsight:
            had_missed = hindsight.has_missed
            rollout = hindsight.observe(rollout)
            # The run's first steps that miss their goal set the unit of its rewards.
            if hindsight.has_missed and not (had_missed or self._has_unit):
                self.rewards.fit_to(hindsight.rewards.size)
        self.buffer.add(rollout, self._priorities.top)

    def preload(self, column: Rollout, folded: Rollout) -> None:
        if self.buffer.transitions:  # it has been saved, with them
            return
        self.rewards.observe(column)
        for index in range(len(folded.slots)):
            self.store(folded.columns(np.array([index])))
        self._start = max(0, self._start - self.buffer.transitions)

    def _shorten_refill(self, progress: float) -> None:
        """Ends the refilling of the buffer once it has taken half of what was left of the run, so the rest learns."""
        if self._resumed_at is None:
            self._resumed_at = progress
        if progress >= (self._resumed_at + 1) / 2 and self._entered >= self._sampler.size:
            self._start = min(self._start, self._entered)
        self._refills = self._entered < self._start

    def _of_all_ranks(self, rollout: Rollout) -> list[Rollout]:
        group = self._group
        if group.size == 1 or self._rank_data == "shared":
            return [rollout]
        if self._rank_data == "own":  # each rank counts its slots from 0
            rollout = replace(rollout, slots=rollout.slots * group.size + group.rank)
        return [Rollout(**arrays) for arrays in group.gather({name: getattr(rollout, name) for name in AXES})]

    def after_update(self) -> None:
        if self._config.prioritised:
            self._priorities.settle(self.buffer)

    def as_learned_from(self, rollout: Rollout) -> Rollout:
        if self._is_trained and self._entered <= self._start:
            # Moving its normalisers would spoil the policy that fills the buffer, with no update to make up for it.
            return replace(rollout, valid=rollout.valid & False)
        return self._hindsight.with_mixed_goals(rollout) if self._hindsight else rollout

    def updates(self, batches: int, gradient_steps: int) -> int:
        return gradient_steps

    def metrics(self) -> dict[str, float]:
        beta = {"schedule/priority_beta": self._priorities.beta} if self._config.prioritised else {}
        return {"replay/transitions": self.buffer.transitions, **beta}

    def state_dict(self) -> FeedState:
        state = FeedState(rng=json.dumps(self._rng.bit_generator.state))
        if self._hindsight:
            state |= {"hindsight": dict(self._hindsight.counts), "remainders": self._hindsight.rewards.state()}
        if self._config.save_replay:
            state["buffer"] = {name: torch.from_numpy(array) for name, array in self.buffer.state().items()}
            state |= {"entered": self._entered, "owed": self._owed, "top_priority": self._priorities.top}
            state |= {"start": self._start} if self._start < self._config.replay_start else {}
        return state

    def load_state_dict(self, state: FeedState) -> None:
        bits = self._rng.bit_generator
        bits.state = json.loads(state["rng"])
        if self._group.rank:  # the saved state is rank 0's
            bits.state = np.random.PCG64([int(bits.random_raw()), self._group.rank]).state
        if self._hindsight and "hindsight" in state:  # a resume without a buffer may turn it on
            self._hindsight.counts.update(state["hindsight"])
            self._hindsight.rewards.restore(state["remainders"])
        self._refills = "buffer" not in state
        self._is_trained |= self._refills
        self._has_unit |= self._refills
        if "buffer" in state:
            saved = {name: tensor.numpy() for name, tensor in state["buffer"].items()}
            self.buffer = Buffer(self._spec, int(saved["capacity"]), self._config.prioritised, self._config.hindsight)
            self.buffer.restore(saved)
            self._start = min(self._start, state.get("start", self._start))
            self._entered = state["entered"]
            self._owed = state["owed"]
            self._priorities.top = state["top_priority"]


def _size_problems(config: Config, batch_rows: int) -> Iterator[str]:
    replay = config.replay
    cluster = config.cluster
    rows = batch_rows * (cluster.learners if cluster.rank_data == "own" else 1)
    if replay.replay_size < max(replay.replay_start, 2 * rows):
        yield (
            f"--replay-size ({replay.replay_size}) must hold --replay-start ({replay.replay_start}) and two "
            f"batches of rollouts ({2 * rows})."
        )


def _require_memory(spec: RolloutSpec, config: Config, group: Group) -> None:
    replay = config.replay
    memory = hardware.memory()
    ranks = group.gather(host := socket.gethostname()).count(host)  # on this machine
    needed = buffer_bytes(spec, replay.replay_size, replay.prioritised, replay.hindsight) * (ranks + replay.save_replay)
    if needed > memory:
        raise UsageError(
            f"a replay buffer of {replay.replay_size:,} needs {needed / 1e9:,.1f} GB"
            f"{f' on {ranks} ranks' * (ranks > 1)}{' with its copy for saving' * replay.save_replay}, "
            f"and this machine has {memory / 1e9:.1f} GB. Lower --replay-size."
        )
    if replay.replay_size > MOST_ROWS:
        raise UsageError(f"--replay-size can be {MOST_ROWS:,} at most.")


def _goal_rules(config: Config, group: Group) -> GoalRules:
    """Has the ranks open their copies of the env in turn, since all have the same `env_index`."""
    for _ in range(group.rank):
        group.gather(None)
    rules = GoalRules(config)
    for _ in range(group.rank, group.size):
        group.gather(None)
    return rules
