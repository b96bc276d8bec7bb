"""Implements PPO (Schulman et al. 2017)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from actorlearner import hardware
from actorlearner.algorithms.actor_critic import ENTROPY_TARGET, ActorCritic, approximate_kl
from actorlearner.algorithms.base import Algorithm, Metrics, annealed
from actorlearner.algorithms.declarations import ActorCriticLoss
from actorlearner.algorithms.task import Task, shared_defaults
from actorlearner.config.schema import option
from actorlearner.policy.outputs import Output, ScoredOutputs
from actorlearner.rollout import Axes, Rollout
from actorlearner.spaces.observations import MASK

_KL_MARGIN = 1.5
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


def for_reuse(task: Task, envs: int, length: int) -> dict[str, Any]:
    """Returns the defaults that differ short of a large budget, at which an actor has `envs` and a rollout `length`."""
    if task.largeness == 1:
        return {}
    if task.memory:  # a minibatch takes about as long as its sequences are, however few of them it holds
        batch = task.batch((8, 16), (64, 64))
        table = {**batch, "epochs": task.count(6, 4), "minibatch_size": task.minibatch(batch, 256, 1024), "lam": 0.9}
    elif task.continuous:  # each step changes little, so a short batch would be mostly noise
        table = dict(task.batch((8, envs), (128, length)))
    else:
        table = {}
    return table | ({} if task.continuous else {"activation": "relu"})


class PPO(ActorCritic):
    class Options(ActorCritic.Options):
        epochs: int = option(1, "Passes over each batch.", least=1)
        clip: float = option(0.2, "Clip range of the probability ratio.", above=0)
        clip_floor: float | None = option(None, "Anneal the clip range linearly to this.", least=0)
        value_clip: float | None = option(None, "How far a value may move in one update.", above=0)
        target_kl: float | None = option(None, "End an update once the approximate KL passes 1.5 times this.", above=0)
        random_shift: int = option(0, "Shift training images at random by up to this many pixels.", least=0)

    @classmethod
    def default_options(cls, task: Task) -> dict[str, Any]:
        flat: dict[str, Any] = {"lag": 0, "advantages": "gae", "advantage_floor": 0.0, **task.batch((8, 16), (64, 64))}
        flat |= {"epochs": task.count(10, 4), "minibatch_size": task.minibatch(flat, 128, 256)}
        flat |= {"lr": task.rate(2e-3, 1e-3)}
        flat |= {"max_grad_norm": 0.5, "separate_critic": True, "entropy_target": ENTROPY_TARGET}
        screens = {"rollout_length": 64, "lr": 2.5e-4, "clip": 0.1}
        continuous = {"epochs": 10, "lr": task.rate(1e-3, 5e-4)}
        self_play = {"lr": SELF_PLAY_RATE, "epochs": 3}
        tables: dict[str, Any] = {
            "grids": {"epochs": 4},
            "self_play": self_play,
            "screens": screens,
            "continuous": continuous,
        }
        return shared_defaults(task, flat | for_reuse(task, 16, 64), **tables)

    @classmethod
    def check_options(cls, options: Any, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if options.clip_floor is not None and options.clip_floor > options.clip:
            yield f"--clip-floor ({options.clip_floor}) must not be above --clip ({options.clip})."
        if options.random_shift and not task.images:
            yield "--random-shift moves images, and the policy sees none."

    def speed_advice(self) -> str | None:
        return "lower --epochs" if self.config.epochs > 1 else None

    def declared_loss(self, progress: float) -> ActorCriticLoss:
        """Has the native kernels run in place of `update`. To change the maths, subclass it or use --no-fast."""
        config = self.config
        return replace(
            self.shared_loss(progress),
            clip=self._clip(progress),
            value_clip=config.value_clip,
            kl_limit=config.target_kl and _KL_MARGIN * config.target_kl,
            epochs=config.epochs,
            shifts_images=bool(config.random_shift),
        )

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return clipped_surrogate(log_prob - behaviour_log_prob, advantages, self._clip(progress))

    def update(self, batch: Rollout, progress: float) -> Metrics:
        config, clip = self.config, self._clip(progress)
        with torch.no_grad():
            before = self.policy.unroll(batch)
            # The clipped ratio is to the behaviour policy, so the advantages must not be weighted as well.
            targets, advantages = self.estimate(batch, before, weighted=False)
        steps = torch.stack([batch.log_prob, before.values, targets, advantages, batch.counted]).flatten(1)
        count = self.minibatch_count(batch)
        self.steps_per_batch = config.epochs * count
        # Only extra losses see a minibatch as a rollout, which takes time to gather.
        whole = None if type(self).extra_losses is Algorithm.extra_losses else self._as_columns(batch)
        taken: list[Metrics] = []
        for index, columns in self.minibatches(batch, count):
            output, mask = self.run_minibatch(batch, index, columns)
            actions = {name: array.flatten(0, 1).index_select(0, index) for name, array in batch.actions.items()}
            log_prob, entropy = self.policy.head.score(output.outputs, actions, mask)
            behaviour, old_values, target, advantage, counted = steps[:, index]
            shares, log_ratio = self.shares(counted), log_prob.detach() - behaviour
            drift = torch.stack([approximate_kl(log_ratio), (log_ratio.exp() - 1).abs() > clip])
            kl, clipped = self.optimiser.all_reduce_sum((drift * shares).sum(1))
            # The first step is always taken: with a lag, the policies differ before it.
            if config.target_kl is not None and taken and kl > _KL_MARGIN * config.target_kl:
                break
            policy_loss = self.policy_loss(log_prob, behaviour, self.standardised(advantage, target, shares), progress)
            losses = policy_loss, value_loss(output.values, old_values, target, config.value_clip), entropy
            part, outputs = batch, None
            if whole:
                part = whole.columns(index if columns is None else columns)
                shape = part.valid.shape
                outputs = ScoredOutputs(output, shape, log_prob.view(shape), entropy.view(shape))
            metrics = self.step_on(losses, shares, progress, part, outputs)
            taken.append(metrics | {"ppo/approximate_kl": kl, "ppo/clip_fraction": clipped})
        names = dict.fromkeys(name for each in taken for name in each)
        means: Metrics = {name: _mean([each[name] for each in taken if name in each]) for name in names}
        means |= {"ppo/epochs_completed": len(taken) / count, "schedule/clip": clip}
        return means | self.diagnose(before, batch, targets, self.shares(batch.counted))

    def _clip(self, progress: float) -> float:
        return annealed(self.config.clip, self.config.clip_floor, progress)

    def _as_columns(self, batch: Rollout) -> Rollout:
        """Returns a batch whose columns are what minibatches draw: sequences with a core, or else single steps."""
        if self.policy.state_size:
            return batch
        length, successors = len(batch.valid), batch.next_obs
        steps = batch.map(lambda array: array.flatten(0, 1)[None], Axes.STEP)
        steps = steps.map(lambda array: torch.cat([array] * length), Axes.SLOT)
        obs = {key: torch.stack([array[:-1], successors[key]]).flatten(1, 2) for key, array in batch.obs.items()}
        # Each step is followed by its true successor now, so no final observation is needed.
        return replace(steps.map(lambda array: array[:0], Axes.FINAL), obs=obs)

    def minibatch_count(self, batch: Rollout) -> int:
        """Returns the same count on every rank. Minibatches are made equal, so that none is a stray step or two."""
        size, steps = self.config.minibatch_size, batch.valid.numel()
        if "share" in batch.extras:
            steps = int(batch.extras["share"].sum())
        count = -(-steps // size) if size else 1
        return self.optimiser.all_reduce_max(max(1, min(count, len(batch.state)) if self.policy.state_size else count))

    def minibatches(self, batch: Rollout, count: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yields indices into the flat steps and, for a recurrent policy, the whole columns that they make up."""
        (length, width), device, recurrent = batch.valid.shape, batch.valid.device, self.policy.state_size
        units = torch.arange(width if recurrent else length * width, device=device)
        if "share" in batch.extras:
            share = batch.extras["share"]
            units = units[share[0] if recurrent else share.flatten()]
        for _ in range(self.config.epochs):
            order = self._on_device(torch.randperm(len(units), generator=self.generator))
            for part in units[order].tensor_split(count):
                part = part if len(part) else units[:1]  # a rank with too few units must still take every step
                if recurrent:
                    yield (torch.arange(length, device=device)[:, None] * width + part).flatten(), part
                else:
                    yield part, None

    def run_minibatch(self, batch: Rollout, index: Tensor, columns: Tensor | None) -> tuple[Output, Tensor | None]:
        """Runs the policy on a minibatch, and returns its action mask too."""
        obs = {key: array.flatten(0, 1).index_select(0, index) for key, array in batch.obs.items()}
        if most := self.config.random_shift:
            # One shift for a whole sequence, or the core would see the camera shake.
            count = len(index if columns is None else columns)
            shifts = self._on_device(torch.randint(-most, most + 1, (count, 2), generator=self.generator))
            shifts = shifts.repeat(len(index) // count, 1)
            obs |= {leaf.key: random_shift(obs[leaf.key], shifts) for leaf in self.policy.leaves if leaf.axes}
        state, resets = (batch.state[:1], None) if columns is None else (batch.state[columns], batch.resets[:, columns])
        return self.policy(obs, state, resets), obs.get(MASK)

    def _on_device(self, drawn: Tensor) -> Tensor:
        return hardware.tensor(drawn, self.policy.device)


def _mean(values: list) -> Tensor | float:
    return torch.stack(values).mean() if isinstance(values[0], Tensor) else values[0]
