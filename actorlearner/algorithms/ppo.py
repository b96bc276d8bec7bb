"""PPO (Schulman et al. 2017) and its asynchronous form."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from actorlearner.algorithms.base import ActorCritic, Metrics, annealed, approximate_kl
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK


def clipped_surrogate(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The policy loss of each step (eq. 7)."""
    ratio = log_ratio.clamp(max=20).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """With `clip`, a value gains nothing by moving further than that, as in Stable-Baselines3."""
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


class PPO(ActorCritic):
    defaults = "ppo"

    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        return clipped_surrogate(log_prob - behaviour_log_prob, advantages, self._clip(progress))

    def update(self, batch: Rollout, progress: float) -> Metrics:
        config, clip = self.config, self._clip(progress)
        with torch.no_grad():
            before = self.policy.unroll(batch)
            # The clipped ratio is to the behaviour policy, so the advantages must not be weighted as well.
            targets, advantages = self.estimate(batch, before, weighted=False)
        steps = torch.stack([batch.log_prob, before.values, targets, advantages, batch.counted]).flatten(1)
        count = self._minibatch_count(batch)
        taken: list[Metrics] = []
        for index, columns in self._minibatches(batch, count):
            log_prob, entropy, values = self._evaluate(batch, index, columns)
            behaviour, old_values, target, advantage, counted = steps[:, index]
            shares, log_ratio = self.shares(counted), log_prob.detach() - behaviour
            drift = torch.stack([approximate_kl(log_ratio), (log_ratio.exp() - 1).abs() > clip])
            kl, clipped = self.optimiser.total((drift * shares).sum(1))
            # The first step is always taken: with a lag, the policies differ before it.
            if config.target_kl is not None and taken and kl > 1.5 * config.target_kl:
                break
            policy_loss = self.policy_loss(log_prob, behaviour, self.standardised(advantage, target, shares), progress)
            metrics = self.descend(
                policy_loss, value_loss(values, old_values, target, config.value_clip), entropy, shares, progress
            )
            taken.append(metrics | {"ppo/approximate_kl": kl, "ppo/clip_fraction": clipped})
        means: Metrics = {name: _mean([each[name] for each in taken]) for name in taken[0]}
        means |= {"ppo/epochs_completed": len(taken) / count, "schedule/clip": clip}
        return means | self.diagnose(before, batch, targets, self.shares(batch.counted))

    def _clip(self, progress: float) -> float:
        return annealed(self.config.clip, self.config.clip_floor, progress)

    def _minibatch_count(self, batch: Rollout) -> int:
        """The same on every rank. Minibatches are made equal, so that none is a stray step or two."""
        size, steps = self.config.minibatch_size, batch.valid.numel()
        if "share" in batch.extras:
            steps = int(batch.extras["share"].sum())
        count = -(-steps // size) if size else 1
        return self.optimiser.most(max(1, min(count, len(batch.state)) if self.policy.state_size else count))

    def _minibatches(self, batch: Rollout, count: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Indices into the flat steps and, for a recurrent policy, the whole columns that they make up."""
        (length, width), device, recurrent = batch.valid.shape, batch.valid.device, self.policy.state_size
        units = torch.arange(width if recurrent else length * width, device=device)
        if "share" in batch.extras:
            share = batch.extras["share"]
            units = units[share[0] if recurrent else share.flatten()]
        for _, number in product(range(self.config.epochs), range(count)):
            if number == 0:
                parts = units[self._on_device(torch.randperm(len(units), generator=self.generator))].tensor_split(count)
            # A rank with fewer units than minibatches must still take every step.
            part = parts[number] if len(parts[number]) else units[:1]
            yield (
                ((torch.arange(length, device=device)[:, None] * width + part).flatten(), part)
                if recurrent
                else (part, None)
            )

    def _evaluate(self, batch: Rollout, index: Tensor, columns: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        obs = {key: array.flatten(0, 1).index_select(0, index) for key, array in batch.obs.items()}
        if most := self.config.random_shift:
            # One shift for a whole sequence, or the core would see the camera shake.
            count = len(index if columns is None else columns)
            shifts = self._on_device(torch.randint(-most, most + 1, (count, 2), generator=self.generator))
            shifts = shifts.repeat(len(index) // count, 1)
            obs |= {leaf.key: random_shift(obs[leaf.key], shifts) for leaf in self.policy.leaves if leaf.axes}
        state, resets = (batch.state[:1], None) if columns is None else (batch.state[columns], batch.resets[:, columns])
        outputs, values, _ = self.policy(obs, state, resets)
        actions = {name: array.flatten(0, 1).index_select(0, index) for name, array in batch.actions.items()}
        return *self.policy.head.score(outputs, actions, obs.get(MASK)), values

    def _on_device(self, drawn: Tensor) -> Tensor:
        device = self.policy.device
        return drawn.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else drawn.to(device)


class APPO(PPO):
    """The same update. Its defaults let the actors run ahead, and V-trace makes up for that."""

    defaults = "appo"


def _mean(values: list) -> Tensor | float:
    return torch.stack(values).mean() if isinstance(values[0], Tensor) else values[0]
