"""Computes the actor-critics' updates natively: whole for an MLP, and PPO's loss alone for other networks."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.declarations import ActorCriticLoss
from actorlearner.fast import structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Kernels, Struct
from actorlearner.fast.native_optimiser import RankSums
from actorlearner.fast.updates import NativeUpdate
from actorlearner.policy.outputs import Output
from actorlearner.rollout import Rollout
from actorlearner.spaces.observations import MASK

_FIGURES = CONSTANTS["FIGURES"]
_KL = CONSTANTS["APPROXIMATE_KL"]
_NORM = CONSTANTS["GRADIENT_NORM"]


class NativeActorCritic(NativeUpdate):
    """Makes the whole update one call. The minibatches are the plain update's, from the algorithm's generator."""

    @classmethod
    def obstacle(cls, algorithm: Any) -> str | None:
        return (
            "--random-shift runs in torch" if algorithm.declared_loss(0).shifts_images else super().obstacle(algorithm)
        )

    def run(self, batch: Rollout, loss: ActorCriticLoss) -> Metrics:
        length, slots = batch.valid.shape
        count = 1 if loss.clip is None else self.algorithm.minibatch_count(batch)
        order = None if count * loss.epochs == 1 else self._shuffled(batch, loss.epochs)
        figures = np.zeros((loss.epochs * count, _FIGURES))
        summary = np.zeros(CONSTANTS["SUMMARIES"])
        call = STRUCTS["ActorCriticUpdate"](
            network=self.network,
            optimiser=self.optimiser.struct(self.sums.function),
            objective=_objective(self.head, batch, loss, count, np.empty((3, length * slots), np.float32)),
            threads=self.threads,
            length=length,
            slots=slots,
            finals=batch.final_index.shape[0],
            obs=self.inputs.rows(batch.obs, (length + 1, slots)),
            final_obs=self.inputs.rows(batch.final_obs, batch.final_index.shape[:1]),
            **{
                name: _array(getattr(batch, name))
                for name in ("final_index", "reward", "terminated", "truncated", "valid")
            },
            estimator=CONSTANTS["VTRACE" if loss.vtrace else "GAE"],
            gamma=loss.gamma,
            lam=loss.lam,
            rho_max=loss.rho_max,
            c_max=loss.c_max,
            epochs=loss.epochs,
            minibatches=count,
            shuffled=0 if order is None else order.shape[1],
            order=order,
            kl_limit=_or_infinity(loss.kl_limit),
            figures=figures,
            summary=summary,
        )
        self.kernels.run(call)
        taken, explained_variance, behaviour_kl = summary.tolist()
        self.count(figures[: int(taken), _NORM])
        diagnostics = {"learner/explained_variance": explained_variance, "learner/behaviour_kl": behaviour_kl}
        return _metrics(figures[: int(taken)], loss, count) | diagnostics

    def _shuffled(self, batch: Rollout, epochs: int) -> np.ndarray:
        """Returns this rank's steps in each epoch's order, [epochs, steps]."""
        own = np.flatnonzero(batch.extras["share"].numpy()) if "share" in batch.extras else None
        order = torch.empty(epochs, batch.valid.numel() if own is None else len(own), dtype=torch.int64)
        for row in order:
            torch.randperm(len(row), generator=self.algorithm.generator, out=row)
        return order.numpy() if own is None else own[order.numpy()]


class NativeMinibatchLoss:
    """Stands in for PPO's update on any network. Torch runs the network, and one call each minibatch's loss."""

    def __init__(self, kernels: Kernels, algorithm: Any) -> None:
        self._kernels = kernels
        self._algorithm = algorithm
        self._sums = RankSums(algorithm.optimiser.group)

    @staticmethod
    def suits(algorithm: Algorithm) -> bool:
        loss, policy = algorithm.declared_loss(0), algorithm.policy
        has_minibatches = isinstance(loss, ActorCriticLoss) and loss.clip is not None
        return has_minibatches and policy.device.type == "cpu" and not structs.head_obstacle(policy)

    def __call__(self, batch: Rollout, progress: float) -> Metrics:
        algorithm, loss = self._algorithm, self._algorithm.declared_loss(progress)
        with torch.no_grad():
            before = algorithm.policy.unroll(batch)
            targets, advantages = algorithm.estimate(batch, before, weighted=False)
        estimates = torch.stack([before.values, targets, advantages]).flatten(1).numpy()
        count = algorithm.minibatch_count(batch)
        objective = _objective(structs.head_struct(algorithm.policy.head), batch, loss, count, estimates)
        taken: list[np.ndarray] = []
        for index, columns in algorithm.minibatches(batch, count):
            output = algorithm.run_minibatch(batch, index, columns)[0]
            kl_limit = _or_infinity(loss.kl_limit if taken else None)  # the first step is always taken
            total, figures = self._loss(objective, index, output, kl_limit)
            if figures[_KL] > kl_limit:
                break
            figures[_NORM] = algorithm.optimiser.step(total).item()
            taken.append(figures)
        diagnostics = algorithm.diagnose(before, batch, targets, algorithm.shares(batch.counted))
        return _metrics(np.stack(taken), loss, count) | diagnostics

    def _loss(self, objective: Struct, index: Tensor, output: Output, kl_limit: float) -> tuple[Tensor, np.ndarray]:
        """Returns a tensor that has the loss's gradient, and the minibatch's figures."""
        head, (outputs, values, _) = self._algorithm.policy.head, output
        gradient = np.empty((outputs.shape[0] + 1, index.shape[0]), np.float32)
        log_std_gradient = np.empty(head.actions.continuous, np.float32)
        figures = np.empty(_FIGURES)
        call = STRUCTS["MinibatchLoss"](
            objective=objective,
            count=index.shape[0],
            index=_array(index),
            outputs=_array(outputs.detach()),
            values=_array(values.detach()),
            gradient=gradient,
            log_std_gradient=log_std_gradient,
            kl_limit=kl_limit,
            all_reduce=self._sums.function,
            figures=figures,
        )
        with self._sums.raising():
            self._kernels.run(call)
        gradients = gradient[:-1], gradient[-1], None if head.log_std is None else log_std_gradient
        return _WithGradients.apply(gradients, outputs, values, head.log_std), figures


class _WithGradients(torch.autograd.Function):
    """Gives a scalar whose gradients with respect to some tensors are the arrays that it is given."""

    @staticmethod
    def forward(context: Any, gradients: tuple[np.ndarray | None, ...], *tensors: Tensor | None) -> Tensor:
        context.gradients = gradients
        return torch.zeros(())

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        factor = scale.item()
        return None, *(None if each is None else torch.from_numpy(each * factor) for each in context.gradients)


def _objective(head: Any, batch: Rollout, loss: ActorCriticLoss, minibatches: int, estimates: np.ndarray) -> Struct:
    """Describes the loss on a batch. `estimates` [3, steps] holds or takes its values, targets and advantages."""
    steps = estimates.shape[1]
    actions = {"discrete": np.empty((steps, 0), np.int64), "continuous": np.empty((steps, 0), np.float32)}
    actions |= {name: _array(tensor).reshape(steps, -1) for name, tensor in batch.actions.items()}
    return STRUCTS["Objective"](
        head=head,
        steps=steps,
        **actions,
        mask=_array(batch.obs[MASK])[:-1].reshape(steps, -1) if MASK in batch.obs else None,
        behaviour=_array(batch.log_prob).ravel(),
        counted=_array(batch.counted).ravel(),
        old_values=estimates[0],
        targets=estimates[1],
        advantages=estimates[2],
        surrogate=CONSTANTS["POLICY_GRADIENT" if loss.clip is None else "CLIPPED"],
        clip=_or_infinity(loss.clip),
        value_clip=_or_infinity(loss.value_clip),
        value_coef=loss.value_coef,
        entropy_coef=loss.entropy_coef,
        normalise_advantages=loss.normalise_advantages,
        advantage_floor=loss.advantage_floor,
        variance=loss.variance,
        variance_memory=max(1, loss.advantage_memory * loss.epochs * minibatches),
    )


def _metrics(figures: np.ndarray, loss: ActorCriticLoss, minibatches: int) -> Metrics:
    """Returns the means over the gradient steps, under the names that the plain update gives them."""
    policy, value, entropy, kl, clipped, norm = (figures.sum(0) / len(figures)).tolist()
    metrics: Metrics = {
        "loss/total": policy + loss.value_coef * value - loss.entropy_coef * entropy,
        "loss/policy": policy,
        "loss/value": value,
        "loss/entropy": entropy,
        "learner/gradient_norm": norm,
        "schedule/entropy_coef": loss.entropy_coef,
    }
    if loss.clip is not None:
        metrics |= {"ppo/approximate_kl": kl, "ppo/clip_fraction": clipped, "schedule/clip": loss.clip}
        metrics["ppo/epochs_completed"] = len(figures) / minibatches
    return metrics


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())


def _or_infinity(limit: float | None) -> float:
    return math.inf if limit is None else limit
