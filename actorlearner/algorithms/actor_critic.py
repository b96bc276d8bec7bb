"""Computes what all actor-critics share: targets, advantages, and the value and entropy terms."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from actorlearner import returns
from actorlearner.algorithms.base import Algorithm, Metrics, annealed
from actorlearner.algorithms.entropy import EntropySteering, largest_entropy
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.task import Task
from actorlearner.config.schema import option
from actorlearner.data.rollout import Rollout
from actorlearner.policy.outputs import ScoredOutputs
from actorlearner.policy.policy import Policy

ENTROPY_TARGET = 0.5
_DIAGNOSTICS_PERIOD = 16


class ActorCritic(Algorithm):
    """Takes one gradient step for each batch. A subclass says what the policy's loss is."""

    class Options(Algorithm.Options):
        lam: float = option(0.95, "Lambda of V-trace and GAE.", least=0, most=1)
        advantages: Literal["vtrace", "gae"] = option("vtrace", "How targets and advantages are estimated.")
        rho_max: float = option(1.0, "V-trace: the limit of importance weights.", above=0)
        c_max: float = option(1.0, "V-trace: the limit of trace coefficients.", above=0)
        normalise_advantages: bool = option(True, "Centre each gradient step's advantages, and scale them.")
        advantage_memory: int = option(
            100, "Batches over which the advantages' variance is averaged; 0: each gradient step's own.", least=0
        )
        advantage_floor: float = option(
            0.2, "Divide advantages by no less than this share of the targets' root mean square.", least=0
        )
        value_coef: float = option(0.5, "Weight of the mean squared value error.", least=0)
        entropy_coef: float = option(0.003, "Weight of the entropy bonus.", least=0)
        entropy_floor: float | None = option(None, "Anneal the entropy weight linearly to this.", least=0)
        entropy_target: float | None = option(
            None,
            "Raise the entropy weight while discrete actions have less than this fraction of the largest entropy. "
            "The fraction falls to 0 over three quarters of the run.",
            above=0,
            most=1,
        )

    config: Options
    worth_varying = {
        "gamma": "none,0.95,0.99,0.997",
        "lam": "0.8,0.9,0.95,0.99",
        "entropy_coef": "3e-4..0.05",
        "rollout_length": "16,32,64,128,256",
    }

    def __init__(self, policy: Policy, optimiser: Optimiser, config: Options) -> None:
        super().__init__(policy, optimiser, config)
        self.steps_per_batch = 1
        # The gradient steps so far, and the running variance of their advantages. Apple's GPUs have no float64.
        dtype = torch.float32 if policy.device.type == "mps" else torch.float64
        self.advantage_variance = torch.zeros(2, dtype=dtype, device=policy.device)
        self._entropy_factor: Tensor | None = None
        self._updates_since_report = 0
        self._steering = None
        if config.entropy_target and config.entropy_coef:
            self._steering = EntropySteering(config.entropy_target, config.entropy_coef, policy.device)

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        return {"entropy_target": ENTROPY_TARGET} | super().default_options(task)

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if options.entropy_floor is not None and options.entropy_floor > options.entropy_coef:
            yield f"--entropy-floor ({options.entropy_floor}) must not exceed --entropy-coef ({options.entropy_coef})."
        if options.entropy_target and (task.continuous or not options.entropy_coef):
            yield "--entropy-target needs actions that are all discrete, and an --entropy-coef above 0 to raise."
        if options.distribution in ("epsilon_greedy", "joint_epsilon_greedy") and cls.head != "epsilon_greedy":
            yield f"{cls.__name__} learns from the probabilities of its actions: drop --distribution epsilon_greedy."

    @abstractmethod
    def policy_loss(self, log_prob: Tensor, behaviour_log_prob: Tensor, advantages: Tensor, progress: float) -> Tensor:
        """Returns the policy's loss at each step."""

    def entropy_weight(self, progress: float) -> Tensor | float:
        """Returns the weight of the entropy bonus, as its schedule and its steering have it."""
        weight = annealed(self.config.entropy_coef, self.config.entropy_floor, progress)
        return weight * self._steering.factor if self._steering else weight

    def after_update(self, rollout: Rollout, metrics: Metrics, progress: float) -> None:
        if self._steering and "loss/entropy" in metrics:
            largest = largest_entropy(self.policy.spaces.actions, rollout) / self.optimiser.group.size
            zero = torch.zeros((), device=self.policy.device)
            entropy, most = self.optimiser.all_reduce_sum(torch.stack([zero + metrics["loss/entropy"], zero + largest]))
            self._steering.update(entropy / most, progress)

    def update(self, batch: Rollout, progress: float) -> Metrics:
        outputs = self.policy.unroll(batch)
        targets, advantages = self.estimate(batch, outputs, weighted=True)
        weights = self.step_weights(batch.counted)
        advantages = self.standardised(advantages, targets, weights)
        policy_loss = self.policy_loss(outputs.log_prob, batch.log_prob, advantages, progress)
        losses = policy_loss, (outputs.values - targets).square(), outputs.entropy
        return self.step_on(losses, weights, progress, batch, outputs) | self.diagnose(outputs, batch, targets)

    def estimate(self, batch: Rollout, now: ScoredOutputs, weighted: bool) -> returns.Returns:
        """Returns targets and advantages. `weighted` says whether V-trace's advantages carry an importance weight."""
        config = self.config
        cut = batch.truncated.clone()
        cut[:-1] |= ~batch.valid[1:]
        shared: dict[str, Any] = {
            "rewards": batch.reward,
            "values": now.values.detach(),
            "next_values": self.policy.next_values(batch, now),
            "terminated": batch.terminated,
            "truncated": cut,
            "gamma": batch.discounts(config.gamma),
            "lam": config.lam,
        }
        if config.advantages == "gae":
            return returns.gae(**shared)
        shared |= {"rho_max": config.rho_max, "c_max": config.c_max, "pg_rho_max": config.rho_max if weighted else None}
        return returns.vtrace(log_rhos=now.log_prob.detach() - batch.log_prob, **shared)

    def step_weights(self, counted: Tensor) -> Tensor:
        """Returns each step's weight in a mean over the steps of all ranks."""
        weights = counted.float()
        return weights / self.optimiser.all_reduce_sum(weights.sum()).clamp(min=1)

    def standardised(self, advantages: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Centres advantages and divides them by their running deviation, or by the floor if that is larger.

        A batch's own deviation would scale down just the batches that hold a rare, large reward. Once a task is solved
        the advantages are noise, which the floor keeps from being scaled up.
        """
        if not self.config.normalise_advantages:
            return advantages
        all_reduce = self.optimiser.all_reduce_sum
        centred = advantages - all_reduce((advantages * weights).sum())
        squares = torch.stack([centred.square(), targets.square(), weights]).flatten(1)
        variance, size, inverse_count = all_reduce(squares @ weights.flatten())
        deviation = self._running_variance(variance / (1 - inverse_count).clamp(min=0.5)).sqrt() + 1e-8
        divisor = torch.maximum(deviation, self.config.advantage_floor * size.sqrt() + 1e-8)
        # An entropy bonus that kept its size while the floor shrank the advantages would undo a solved policy.
        self._entropy_factor = (deviation / divisor).detach() if self.config.advantage_floor else None
        return centred / divisor

    @torch.no_grad()
    def _running_variance(self, variance: Tensor) -> Tensor:
        """Takes in one gradient step's variance, unless it is not finite, and returns the running one."""
        steps, running = self.advantage_variance
        memory = max(1, self.config.advantage_memory * self.steps_per_batch)
        moved = torch.stack([steps + 1, running + (variance - running) / (steps + 1).clamp(max=memory)])
        self.advantage_variance.copy_(torch.where(variance.isfinite(), moved, self.advantage_variance))
        return self.advantage_variance[1].to(variance.dtype, copy=True)

    def step_on(
        self, losses: tuple[Tensor, ...], weights: Tensor, progress: float, batch: Rollout | None, now: ScoredOutputs
    ) -> Metrics:
        """Takes a gradient step on the policy, value and entropy `losses` of each step, and a batch's extra losses."""
        ranks = self.optimiser.group.size
        means = torch.stack(losses).flatten(1).mul(weights.flatten() * ranks if ranks > 1 else weights.flatten()).sum(1)
        terms = dict(zip(("policy", "value", "entropy"), means.unbind(), strict=True))
        entropy_coef = self.entropy_weight(progress)
        if (factor := self._entropy_factor) is not None:
            # Only the gradient is scaled, so that the entropy is logged as it is.
            terms["entropy"] = terms["entropy"].detach().lerp(terms["entropy"], factor)
        if batch is not None:
            terms = self.with_extra_losses(terms, batch, now)
        coefficients = {"value": self.config.value_coef, "entropy": -entropy_coef}
        return self.gradient_step(terms, coefficients) | {"schedule/entropy_coef": entropy_coef}

    def state_dict(self) -> dict[str, object]:
        steering = self._steering.state_dict() if self._steering else None
        return {"advantage_variance": self.advantage_variance.tolist(), "entropy_steering": steering}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.advantage_variance.copy_(self.advantage_variance.new_tensor(state["advantage_variance"]))
        if self._steering and state["entropy_steering"]:  # a resume may have added --entropy-target
            self._steering.load_state_dict(state["entropy_steering"])

    def after_report(self) -> None:
        self._updates_since_report = 0

    @torch.no_grad()
    def diagnose(self, now: ScoredOutputs, batch: Rollout, targets: Tensor) -> Metrics:
        """Returns explained variance and KL. Most calls skip them, since they would slow a small network's updates."""
        self._updates_since_report += 1
        if self._updates_since_report % _DIAGNOSTICS_PERIOD != 1:
            return {}
        both = torch.stack([targets.flatten() - now.flat.values, targets.flatten()])
        weights = batch.counted.flatten() / batch.counted.sum().clamp(min=1)
        unexplained, spread = ((both - (both * weights).sum(1, keepdim=True)).square() * weights).sum(1)
        kl = (approximate_kl(now.log_prob - batch.log_prob).flatten() * weights).sum()
        return {"learner/explained_variance": 1 - unexplained / spread, "learner/behaviour_kl": kl}


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """Returns an estimate for each step that is never negative: r - 1 - log r."""
    return log_ratio.exp() - 1 - log_ratio
