"""Implements double, duelling, n-step DQN (Mnih et al. 2015).

An action of several parts has a value for each combination or, if those are too many, is worth the sum of its parts.
"""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from actorlearner import returns
from actorlearner.algorithms.base import Algorithm, Metrics, annealed, own_methods
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.feeds.samples import Transitions
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.task import Task, shared_defaults
from actorlearner.config.schema import option
from actorlearner.data.spaces.observations import MASK
from actorlearner.policy.heads import MOST_COMBINATIONS, EpsilonGreedy
from actorlearner.policy.outputs import Outputs
from actorlearner.policy.policy import Policy


def q_loss(values: Tensor, targets: Tensor, huber_delta: float | None) -> Tensor:
    """Returns half of each squared error, which is least at the targets' mean. Huber's loss leans to their median."""
    if huber_delta is None:
        return (values - targets).square() / 2
    return functional.huber_loss(values, targets, reduction="none", delta=huber_delta)


class DQN(Algorithm):
    """Learns action values from replay, with targets from a copy of the network that is renewed now and then."""

    feed = ReplayFeed
    head = "epsilon_greedy"

    class Options(Algorithm.Options):
        duelling: bool = option(True, "Learn a state value and advantages.", fixed=True)
        double_q: bool = option(True, "Choose the next action with the online network.")
        huber_delta: float | None = option(
            None, "Clip each error's gradient to this, which underrates rare rewards; none: the squared error.", above=0
        )
        target_period: int = option(100, "Updates between copies to the target network.", least=1)
        exploration: Literal["schedule", "spread"] = option(
            "schedule", "One falling epsilon, or one for each env as in Ape-X."
        )
        epsilon_start: float = option(1.0, "Epsilon at the start.", least=0, most=1)
        epsilon_end: float = option(0.02, "Epsilon at the end of its schedule.", least=0, most=1)
        epsilon_fraction: float = option(0.1, "The share of --steps over which epsilon falls.", above=0, most=1)

    config: Options
    worth_varying = {
        "gamma": "0.95,0.98,0.99,0.995",
        "n_step": "1,3,5,10",
        "target_period": "25..1000",
        "epsilon_fraction": "0.05..0.6",
        "epsilon_end": "0.005..0.1",
        "minibatch_size": "64,128,256",
    }

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        flat: dict[str, object] = {"steps": 400_000, "envs_per_actor": 8, "rollout_length": 16}
        # Much of a short run's play is random, which longer targets would blame on the first action.
        flat |= {"n_step": task.count(1, 5), "target_period": task.count(50, 200)}
        flat |= {"epsilon_fraction": task.rate(0.3, 0.1)}
        flat |= {"minibatch_size": 128, "updates_per_step": 1 / task.size(4, 16), "gamma": 0.99}
        flat |= {"held_noise_steps": task.held_noise_steps}
        if not own_methods(cls, DQN) and len(task.choices) > 1 and math.prod(task.choices) <= MOST_COMBINATIONS:
            flat["distribution"] = "joint_epsilon_greedy"  # a subclass may read the outputs part by part
        network = {"hidden": (128, 128), "activation": "relu", "lr": 1e-3, "max_grad_norm": 10.0}
        grids = {"steps": 1_000_000, "lr": 5e-4, "minibatch_size": 64, "replay_start": 5_000, "target_period": 250}
        screens = {"lr": 1e-4, "n_step": 3, "optimiser_eps": 1.5e-4, "max_grad_norm": 10.0, "minibatch_size": 64}
        screens |= {"replay_size": 500_000, "replay_start": 20_000, "target_period": 500, "epsilon_end": 0.01}
        return shared_defaults(task, flat | network, grids=grids, screens=screens, atari={"huber_delta": 1.0})

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if (options.critic_only or options.central_critic) and not options.duelling:
            yield f"{cls.__name__}'s only critic is its duelling state value: drop --no-duelling."

    def __init__(self, policy: Policy, optimiser: Optimiser, config: Options) -> None:
        super().__init__(policy, optimiser, config)
        # It shares the policy's normalisers, so that both networks see the same inputs.
        self.target = deepcopy(policy.network).requires_grad_(False).eval()
        policy.epsilon.fill_(config.epsilon_start if config.exploration == "schedule" else config.epsilon_end)
        policy.duelling = config.duelling
        if config.exploration == "spread":  # each env has its own epsilon (Horgan et al. 2018)
            policy.epsilon_range.copy_(torch.tensor([0.4, 0.4**8]))

    def after_warm_start(self) -> None:
        self.target.load_state_dict(self.policy.network.state_dict())

    def acting_parameters(self) -> list[Tensor]:
        """Returns none, since its policy is its critic."""
        return []

    def update(self, batch: Iterable[Transitions], progress: float) -> Metrics:
        metrics: Metrics = {}
        for transitions in batch:
            metrics = self._learn(transitions.unrolled(self.policy))
            if self.optimiser.updates % self.config.target_period == 0:
                self.target.load_state_dict(self.policy.network.state_dict())
        return metrics | self.set_exploration(progress)

    def set_exploration(self, progress: float) -> Metrics:
        """Lowers epsilon if it follows a schedule, and returns it as a figure."""
        config = self.config
        if config.exploration != "schedule":
            return {}
        epsilon = annealed(config.epsilon_start, config.epsilon_end, min(1, progress / config.epsilon_fraction))
        self.policy.epsilon.fill_(epsilon)
        return {"schedule/epsilon": epsilon}

    def _learn(self, batch: Transitions) -> Metrics:
        targets = self.targets(batch)
        outputs = batch.evaluate(self.policy)
        taken = self.policy.head.own_indices(batch.actions)
        values = self.action_values(outputs, taken, batch.obs.get(MASK)).gather(2, taken.T[..., None]).sum((0, 2))
        loss = (q_loss(values, targets, self.config.huber_delta) * batch.weights).mean()
        batch.errors.append((values.detach() - targets).abs())
        metrics = self.gradient_step(self.with_extra_losses({"q": loss}, batch, outputs))
        return metrics | {"learner/mean_q": values.detach().mean()}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        head = self.policy.head
        mask = batch.next_obs.get(MASK)
        target = batch.evaluate_next(self.policy, self.target)
        online = batch.evaluate_next(self.policy) if self.config.double_q else target
        picked = head.mode(online.flat.outputs, mask)["discrete"] if head.picks else None
        judged = self.action_values(target, picked, mask)
        chooser = self.action_values(online, picked, mask)
        legal = head.choices(judged.new_ones(head.outputs, judged.shape[1]), mask, 0)
        best = returns.greedy_values(chooser.masked_fill(legal.mT == 0, -torch.inf), judged).sum(0)
        return batch.targets(best, self.config.gamma)

    def action_values(self, outputs: Outputs, actions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Returns what each value of each choice adds to the action's worth, [choices, N, largest size].

        Parts that depend on a pick are valued after the picks in `actions`, or else after the best ones.
        """
        head = self.policy.head
        assert isinstance(head, EpsilonGreedy)
        given = head.given(outputs.flat.outputs, actions, mask)
        return head.worth(given, outputs.values if self.config.duelling else None, mask).mT
