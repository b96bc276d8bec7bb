"""Computes the actor-critics' updates natively: whole for a built-in network, or else PPO's loss alone."""

import math
from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from actorlearner.algorithms.actor_critic import ActorCritic
from actorlearner.algorithms.base import Algorithm, Metrics, own_methods, scalar_loss
from actorlearner.algorithms.impala import IMPALA
from actorlearner.algorithms.ppo import KL_MARGIN, PPO, Estimates, Minibatch
from actorlearner.config.schema import PolicyConfig
from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.observations import MASK
from actorlearner.fast import structs
from actorlearner.fast.native.binding import CONSTANTS, STRUCTS, Struct
from actorlearner.fast.updates import NativeUpdate, WholeUpdate
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.outputs import Output, Outputs, ScoredOutputs
from actorlearner.policy.policy import Policy

_FIGURES = CONSTANTS["FIGURES"]
_KL = CONSTANTS["APPROXIMATE_KL"]
_NORM = CONSTANTS["GRADIENT_NORM"]


class NativeIMPALA(WholeUpdate):
    """Makes the whole update one call."""

    mirrors: ClassVar[type[ActorCritic]] = IMPALA
    algorithm: ActorCritic

    def run(self, batch: Rollout, progress: float) -> Metrics:
        return self.take_steps(batch, _Loss(self.algorithm, progress), None)

    def take_steps(self, batch: Rollout, loss: "_Loss", order: np.ndarray | None) -> Metrics:
        """Passes over the steps or columns in each row of `order`, or once over all of them."""
        config = self.algorithm.config
        length, slots = batch.valid.shape
        figures = np.zeros((loss.epochs * loss.minibatches, _FIGURES))
        summary = np.zeros(CONSTANTS["SUMMARIES"])
        call = STRUCTS["ActorCriticUpdate"](
            network=self.network,
            optimiser=self.optimiser.struct(self.sums.function),
            objective=loss.objective(self.head, batch, np.empty((3, length * slots), np.float32)),
            threads=self.threads,
            length=length,
            slots=slots,
            finals=batch.final_index.shape[0],
            obs=self.inputs.rows(batch.obs, (length + 1, slots)),
            final_obs=self.inputs.rows(batch.final_obs, batch.final_index.shape[:1]),
            **{
                name: _array(getattr(batch, name))
                for name in ("state", "final_state", "final_index", "reward", "terminated", "truncated", "valid")
            },
            estimator=CONSTANTS["VTRACE" if config.advantages == "vtrace" else "GAE"],
            discounts=np.full((length, slots), np.asarray(batch.discounts(config.gamma)), np.float32),
            lam=config.lam,
            rho_max=config.rho_max,
            c_max=config.c_max,
            epochs=loss.epochs,
            minibatches=loss.minibatches,
            shuffled=0 if order is None else order.shape[1],
            order=order,
            kl_limit=loss.kl_limit,
            figures=figures,
            summary=summary,
        )
        self.kernels.run(call)
        taken, explained_variance, behaviour_kl = summary.tolist()
        self.count(figures[: int(taken), _NORM])
        diagnostics = {"learner/explained_variance": explained_variance, "learner/behaviour_kl": behaviour_kl}
        return loss.metrics(figures[: int(taken)]) | diagnostics


class NativePPO(NativeIMPALA):
    """Draws the Python update's minibatches from the algorithm's generator, and then makes one call."""

    mirrors = PPO
    algorithm: PPO

    @classmethod
    def obstacle(cls, algorithm: PPO) -> str | None:
        return "--random-shift runs in torch" if algorithm.config.random_shift else super().obstacle(algorithm)

    def run(self, batch: Rollout, progress: float) -> Metrics:
        loss = _ClippedLoss(self.algorithm, progress, batch)
        order = None if loss.minibatches * loss.epochs == 1 else self._shuffled(batch, loss.epochs)
        return self.take_steps(batch, loss, order)

    def _shuffled(self, batch: Rollout, epochs: int) -> np.ndarray:
        """Returns this rank's steps, or its columns for a recurrent policy, in each epoch's order: [epochs, N]."""
        units = slice(1 if self.algorithm.policy.state_size else None)
        own = np.flatnonzero(batch.extras["share"][units].numpy()) if "share" in batch.extras else None
        order = torch.empty(epochs, batch.valid[units].numel() if own is None else len(own), dtype=torch.int64)
        for row in order:
            torch.randperm(len(row), generator=self.algorithm.generator, out=row)
        return order.numpy() if own is None else own[order.numpy()]


class NativeMinibatchLoss(NativeUpdate):
    """Makes PPO's update on any network, and with extra losses. One call gives each minibatch's built-in loss."""

    mirrors = PPO
    python_methods = NativeUpdate.python_methods | {"extra_losses"}
    trial_options = {"random_shift": 0}
    algorithm: PPO

    @classmethod
    def obstacle(cls, algorithm: PPO) -> str | None:
        device = algorithm.policy.device.type
        return structs.head_obstacle(algorithm.policy) if device == "cpu" else f"the network is on {device}"

    @classmethod
    def trial_class(cls, algorithm: Algorithm) -> type[Algorithm]:
        return _WithExtraLoss if "extra_losses" in own_methods(type(algorithm), PPO) else PPO

    @staticmethod
    def trial_policy(policy: Policy) -> Policy:
        """Returns a tiny policy with the same actions. The run's own may be large, and both sides run it alike."""
        config = PolicyConfig(hidden=(8,), core="gru" if policy.state_size else "none", core_size=4)
        return Policy(
            Blueprint(config, Spaces(Box(-9, 9, (3,)), policy.action_space, "info" if policy.mask_leaves else None))
        )

    def __call__(self, batch: Rollout, progress: float) -> Metrics:
        algorithm = self.algorithm
        before, estimates = algorithm.estimate_steps(batch)
        old = Estimates(*estimates)
        loss = _ClippedLoss(algorithm, progress, batch)
        head = structs.head_struct(algorithm.policy.head)
        objective = loss.objective(head, batch, np.stack([old.values, old.targets, old.advantages]))
        columns = algorithm.as_columns(batch) if "extra_losses" in own_methods(type(algorithm), PPO) else None
        taken: list[np.ndarray] = []
        extra: dict[str, list[float]] = defaultdict(list)
        for minibatch in algorithm.minibatches(batch, loss.minibatches):
            output, _ = algorithm.run_minibatch(batch, minibatch)
            kl_limit = loss.kl_limit if taken else math.inf  # the first step is always taken
            total, figures = self._loss(objective, minibatch.rows, output, kl_limit)
            if figures[_KL] > kl_limit:
                break
            for name, term in self._extra_losses(columns, minibatch, output).items() if columns else ():
                total = total + term
                extra[name].append(term.item())
            figures[_NORM] = algorithm.optimiser.step(total).item()
            taken.append(figures)
        metrics = loss.metrics(np.stack(taken))
        metrics["loss/total"] += sum(map(sum, extra.values())) / len(taken)
        metrics |= {f"loss/{name}": fmean(terms) for name, terms in extra.items()}
        return metrics | algorithm.diagnose(before, batch, old.targets)

    def _extra_losses(self, columns: Rollout, drawn: Minibatch, output: Output) -> dict[str, Tensor]:
        """Returns this rank's part of each of the algorithm's own terms."""
        minibatch = columns.columns(drawn.rows if drawn.columns is None else drawn.columns)
        now = _ScoredOnDemand(output, minibatch, self.algorithm.policy)
        built_in = dict.fromkeys(("policy", "value", "entropy"), output.values)  # only so that their names are taken
        terms = self.algorithm.with_extra_losses(built_in, minibatch, now)
        ranks = self.algorithm.optimiser.group.size
        own = {name: scalar_loss(name, term) for name, term in terms.items() if name not in built_in}
        return own if ranks == 1 else {name: term / ranks for name, term in own.items()}

    def _loss(self, objective: Struct, index: Tensor, output: Output, kl_limit: float) -> tuple[Tensor, np.ndarray]:
        """Returns a tensor that has the loss's gradient, and the minibatch's figures."""
        head = self.algorithm.policy.head
        outputs = output.outputs
        gradient = np.empty((outputs.shape[0] + 1, index.shape[0]), np.float32)
        log_std_gradient = np.empty(head.actions.continuous, np.float32)
        figures = np.empty(_FIGURES)
        call = STRUCTS["MinibatchLoss"](
            objective=objective,
            count=index.shape[0],
            index=_array(index),
            outputs=_array(outputs.detach()),
            values=_array(output.values.detach()),
            gradient=gradient,
            log_std_gradient=log_std_gradient,
            kl_limit=kl_limit,
            all_reduce=self.sums.function,
            figures=figures,
        )
        with self.sums.raising():
            self.kernels.run(call)
        # The gradient of a dot product is its other factor.
        tensors = [outputs.flatten(), output.values] + ([] if head.log_std is None else [head.log_std])
        return torch.cat(tensors) @ torch.from_numpy(np.append(gradient, log_std_gradient)), figures


class _ScoredOnDemand(ScoredOutputs):
    """Scores the actions only if it is asked for that, since the kernels do so for the built-in loss."""

    def __init__(self, output: Output, batch: Rollout, policy: Policy) -> None:
        Outputs.__init__(self, output, batch.valid.shape)
        self._score = partial(policy.scored, output, batch)

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("log_prob", "entropy"):
            raise AttributeError(name)
        with torch.enable_grad():
            vars(self).update(vars(self._score()))
        return getattr(self, name)


class _WithExtraLoss(PPO):
    """Stands in for the user's class in a trial, with a term that depends on all that it is given."""

    def extra_losses(self, batch: Rollout, outputs: Outputs) -> dict[str, Tensor]:
        assert isinstance(outputs, ScoredOutputs)
        return {"trial": (batch.reward * (outputs.features.mean(-1) + outputs.log_prob + outputs.entropy)).mean()}


class _Loss:
    """Holds the settings of one update of `ActorCritic`, in the kernels' terms."""

    surrogate = "POLICY_GRADIENT"
    epochs = minibatches = 1
    clip = value_clip = kl_limit = math.inf

    def __init__(self, algorithm: ActorCritic, progress: float) -> None:
        self._algorithm = algorithm
        self._entropy_coef = float(algorithm.entropy_weight(progress))

    def objective(self, head: Struct, batch: Rollout, estimates: np.ndarray) -> Struct:
        """Describes the loss on a batch. `estimates` [3, steps] holds or takes its values, targets and advantages."""
        config = self._algorithm.config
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
            surrogate=CONSTANTS[self.surrogate],
            clip=self.clip,
            value_clip=self.value_clip,
            value_coef=config.value_coef,
            entropy_coef=self._entropy_coef,
            normalise_advantages=config.normalise_advantages,
            advantage_floor=config.advantage_floor,
            variance=self._algorithm.advantage_variance.numpy(),
            variance_memory=max(1, config.advantage_memory * self.epochs * self.minibatches),
        )

    def metrics(self, figures: np.ndarray) -> Metrics:
        """Returns the means over the gradient steps, under the names that the Python update gives them."""
        policy, value, entropy, _, _, norm = (figures.sum(0) / len(figures)).tolist()
        return {
            "loss/total": policy + self._algorithm.config.value_coef * value - self._entropy_coef * entropy,
            "loss/policy": policy,
            "loss/value": value,
            "loss/entropy": entropy,
            "learner/gradient_norm": norm,
            "schedule/entropy_coef": self._entropy_coef,
        }


class _ClippedLoss(_Loss):
    """Adds what PPO has."""

    surrogate = "CLIPPED"

    def __init__(self, algorithm: PPO, progress: float, batch: Rollout) -> None:
        super().__init__(algorithm, progress)
        self.epochs = algorithm.config.epochs
        self.minibatches = algorithm.minibatch_count(batch)
        self.clip = algorithm.clip_range(progress)
        self.value_clip = algorithm.config.value_clip or math.inf
        self.kl_limit = KL_MARGIN * (algorithm.config.target_kl or math.inf)

    def metrics(self, figures: np.ndarray) -> Metrics:
        kl, clipped = figures[:, [_KL, CONSTANTS["CLIP_FRACTION"]]].mean(0).tolist()
        drift = {"ppo/approximate_kl": kl, "ppo/clip_fraction": clipped, "schedule/clip": self.clip}
        return super().metrics(figures) | drift | {"ppo/epochs_completed": len(figures) / self.minibatches}


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy())
