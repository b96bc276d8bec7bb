"""Implements PPO (Schulman et al. 2017)."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from actorlearner.algorithms.actor_critic import ENTROPY_TARGET, ActorCritic, approximate_kl
from actorlearner.algorithms.base import Algorithm, Metrics, annealed, own_methods
from actorlearner.algorithms.task import Task, for_reuse, shared_defaults
from actorlearner.config.schema import option
from actorlearner.data.rollout import Axes, Rollout
from actorlearner.data.spaces.observations import MASK
from actorlearner.policy.outputs import Output, ScoredOutputs
from actorlearner.processes import hardware

KL_MARGIN = 1.5
SELF_PLAY_RATE = 3e-4  # or else a mix of moves follows the luck of the last few batches


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Returns the policy loss of each step (eq. 7)."""
    ratio = log_ratio.clamp(max=20).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """Returns each squared error. With `clip`, a value gains nothing by moving further, as in Stable-Baselines3."""
    if clip is not None:
        values = old_values + (values - old_values).clamp(-clip, clip)
    return (values - targets).square()


def random_shift(images: Tensor, shifts: Tensor) -> Tensor:
    """Moves each of [N, H, W, C] by its row of `shifts` [N, 2], repeating the edges (Kostrikov et al. 2020)."""
    count, height, width, _ = images.shape
    rows, columns = (
        (torch.arange(side, device=images.device) + shifts[:, axis, None]).clamp(0, side - 1)
        for axis, side in enumerate((height, width))
    )
    return images[torch.arange(count, device=images.device)[:, None, None], rows[:, :, None], columns[:, None]]


class Minibatch(NamedTuple):
    rows: Tensor  # of a batch's flattened steps
    columns: Tensor | None  # on the host: the whole sequences that those steps make up, for a recurrent policy


class Estimates(NamedTuple):
    """Holds what is known of some steps, each [N], from before the update."""

    behaviour_log_prob: Tensor
    values: Tensor
    targets: Tensor
    advantages: Tensor
    counted: Tensor


class PPO(ActorCritic):
    """Passes over each batch several times in minibatches, with a loss that keeps the policy near to the old one."""

    class Options(ActorCritic.Options):
        epochs: int = option(1, "Passes over each batch.", least=1)
        clip: float = option(0.2, "Clip range of the probability ratio.", above=0)
        clip_floor: float | None = option(None, "Anneal the clip range linearly to this.", least=0)
        value_clip: float | None = option(None, "How far a value may move in one update.", above=0)
        target_kl: float | None = option(None, "End an update once the approximate KL passes 1.5 times this.", above=0)
        random_shift: int = option(0, "Shift training images at random by up to this many pixels.", least=0)

    config: Options
    worth_varying = {"epochs": "3,6,10", "clip": "0.1,0.2,0.3"}

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        batch = task.batch((8, 16), (64, 64))
        flat: dict[str, object] = {"lag": 0, "advantages": "gae", "advantage_floor": 0.0, **batch}
        flat |= {"epochs": task.count(10, 4), "minibatch_size": task.minibatch(batch, 128, 256)}
        flat |= {"lr": task.rate(2e-3, 1e-3)}
        flat |= {"max_grad_norm": 0.5, "separate_critic": True, "entropy_target": ENTROPY_TARGET}
        screens = {"rollout_length": 64, "lr": 2.5e-4, "clip": 0.1}
        continuous = {"epochs": 10, "lr": task.rate(1e-3, 5e-4)}
        self_play = {"lr": SELF_PLAY_RATE, "epochs": 3}
        flat |= for_reuse(task, 16, 64)
        grids = {"epochs": 4}
        return shared_defaults(task, flat, grids=grids, self_play=self_play, screens=screens, continuous=continuous)

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if options.clip_floor is not None and options.clip_floor > options.clip:
            yield f"--clip-floor ({options.clip_floor}) must not be above --clip ({options.clip})."
        if options.random_shift and not task.images:
            yield "--random-shift moves images, and the policy sees none."

    def speed_advice(self) -> str | None:
        return "lower --epochs" if self.config.epochs > 1 else None

    def update(self, batch: Rollout, progress: float) -> Metrics:
        before, estimates = self.estimate_steps(batch)
        count = self.minibatch_count(batch)
        self.steps_per_batch = self.config.epochs * count
        # Only extra losses see a minibatch as a rollout, which takes time to gather.
        columns = self.as_columns(batch) if "extra_losses" in own_methods(type(self), Algorithm) else None
        taken: list[Metrics] = []
        for minibatch in self.minibatches(batch, count):
            old = Estimates(*estimates[:, minibatch.rows])
            now = self._score(batch, minibatch)
            weights = self.step_weights(old.counted)
            kl, clipped = self._drift(now, old, weights, progress)
            # The first step is always taken: with a lag, the policies differ before it.
            if taken and self.config.target_kl and kl > KL_MARGIN * self.config.target_kl:
                break
            losses = self._losses(now, old, weights, progress)
            metrics = self.step_on(losses, weights, progress, *_as_rollout(columns, minibatch, now))
            taken.append(metrics | {"ppo/approximate_kl": kl, "ppo/clip_fraction": clipped})
        figures = {"ppo/epochs_completed": len(taken) / count, "schedule/clip": self.clip_range(progress)}
        return _means(taken) | figures | self.diagnose(before, batch, Estimates(*estimates).targets)

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return clipped_surrogate(log_prob - behaviour_log_prob, advantages, self.clip_range(progress))

    def clip_range(self, progress: float) -> float:
        return annealed(self.config.clip, self.config.clip_floor, progress)

    @torch.no_grad()
    def estimate_steps(self, batch: Rollout) -> tuple[ScoredOutputs, Tensor]:
        """Returns the policy's outputs for a batch, and the fields of its steps' `Estimates` as [5, T * B]."""
        before = self.policy.unroll(batch)
        # The clipped ratio is to the behaviour policy, so the advantages must not be weighted as well.
        targets, advantages = self.estimate(batch, before, weighted=False)
        return before, torch.stack(
            Estimates(batch.log_prob, before.values, targets, advantages, batch.counted)
        ).flatten(1)

    def _score(self, batch: Rollout, minibatch: Minibatch) -> ScoredOutputs:
        """Runs the policy on a minibatch, and scores its actions. The results are flat, [N]."""
        output, mask = self.run_minibatch(batch, minibatch)
        actions = {name: array.flatten(0, 1).index_select(0, minibatch.rows) for name, array in batch.actions.items()}
        return ScoredOutputs(output, minibatch.rows.shape, *self.policy.head.score(output.outputs, actions, mask))

    def _drift(self, now: ScoredOutputs, old: Estimates, weights: Tensor, progress: float) -> Tensor:
        """Returns the KL from the behaviour policy, and the fraction of ratios beyond the clip, over all ranks."""
        log_ratio = now.log_prob.detach() - old.behaviour_log_prob
        drift = torch.stack([approximate_kl(log_ratio), (log_ratio.exp() - 1).abs() > self.clip_range(progress)])
        return self.optimiser.all_reduce_sum((drift * weights).sum(1))

    def _losses(self, now: ScoredOutputs, old: Estimates, weights: Tensor, progress: float) -> tuple[Tensor, ...]:
        """Returns each step's policy loss, value loss and entropy (eq. 9)."""
        advantages = self.standardised(old.advantages, old.targets, weights)
        policy_loss = self.policy_loss(now.log_prob, old.behaviour_log_prob, advantages, progress)
        return policy_loss, value_loss(now.flat.values, old.values, old.targets, self.config.value_clip), now.entropy

    def as_columns(self, batch: Rollout) -> Rollout:
        """Returns a batch whose columns are what minibatches draw: sequences with a core, or else single steps."""
        if self.policy.state_size:
            return batch
        successors = batch.next_obs
        steps = batch.map(lambda array: array.flatten(0, 1)[None], Axes.STEP)
        steps = steps.map(lambda array: torch.cat([array] * len(batch.valid)), Axes.SLOT)
        obs = {key: torch.stack([array[:-1], successors[key]]).flatten(1, 2) for key, array in batch.obs.items()}
        # Each step is followed by its true successor now, so no final observation is needed.
        return replace(steps.map(lambda array: array[:0], Axes.FINAL), obs=obs)

    def minibatch_count(self, batch: Rollout) -> int:
        """Returns the same count on every rank. Minibatches are made equal, so that none is a stray step or two."""
        size = self.config.minibatch_size
        steps = int(batch.extras["share"].sum()) if "share" in batch.extras else batch.valid.numel()
        count = -(-steps // size) if size else 1
        return self.optimiser.all_reduce_max(max(1, min(count, len(batch.state)) if self.policy.state_size else count))

    def minibatches(self, batch: Rollout, count: int) -> Iterator[Minibatch]:
        """Yields `count` minibatches for each epoch: of whole sequences for a recurrent policy, and else of steps."""
        length, width = batch.valid.shape
        recurrent = self.policy.state_size
        units = torch.arange(width if recurrent else length * width)
        if (shard := batch.extras.get("share")) is not None:
            units = units[(shard[0] if recurrent else shard.flatten()).cpu()]
        for _ in range(self.config.epochs):
            for drawn in units[torch.randperm(len(units), generator=self.generator)].tensor_split(count):
                drawn = drawn if len(drawn) else units[:1]  # a rank with too few units must still take every step
                rows = (torch.arange(length)[:, None] * width + drawn).flatten() if recurrent else drawn
                yield Minibatch(self._on_device(rows), drawn if recurrent else None)

    def run_minibatch(self, batch: Rollout, minibatch: Minibatch) -> tuple[Output, Tensor | None]:
        """Runs the policy on a minibatch, and returns its action mask too."""
        rows, columns = minibatch
        obs = {key: array.flatten(0, 1).index_select(0, rows) for key, array in batch.obs.items()}
        if most := self.config.random_shift:
            # One shift for a whole sequence, or the core would see the camera shake.
            count = len(rows if columns is None else columns)
            shifts = self._on_device(torch.randint(-most, most + 1, (count, 2), generator=self.generator))
            shifts = shifts.repeat(len(rows) // count, 1)
            obs |= {leaf.key: random_shift(obs[leaf.key], shifts) for leaf in self.policy.leaves if leaf.axes}
        state, resets = batch.state[:1], None
        if columns is not None:
            state, resets = batch.state[self._on_device(columns)], batch.core_resets[:, columns]
        return self.policy(obs, state, resets), obs.get(MASK)

    def _on_device(self, drawn: Tensor) -> Tensor:
        return hardware.tensor(drawn, self.policy.device)


def _as_rollout(columns: Rollout | None, drawn: Minibatch, now: ScoredOutputs) -> tuple[Rollout | None, ScoredOutputs]:
    """Returns a minibatch and its outputs as `extra_losses` sees them, [T, B], if there are `columns` to draw from."""
    if columns is None:
        return None, now
    rollout = columns.columns(drawn.rows if drawn.columns is None else drawn.rows[: len(drawn.columns)])
    shape = rollout.valid.shape
    return rollout, ScoredOutputs(now.flat, shape, now.log_prob.view(shape), now.entropy.view(shape))


def _means(steps: list[Metrics]) -> Metrics:
    """Averages each figure over the gradient steps that have it. One that is no tensor is the same in all."""
    names = dict.fromkeys(name for step in steps for name in step)
    figures: dict[str, list] = {name: [step[name] for step in steps if name in step] for name in names}
    return {name: torch.stack(each).mean() if torch.is_tensor(each[0]) else each[0] for name, each in figures.items()}
