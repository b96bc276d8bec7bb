"""DQN (Mnih et al. 2015): double, duelling and n-step. An action of several parts is worth the sum of its parts."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from actorlearner import returns
from actorlearner.algorithms.base import Algorithm, Metrics, annealed
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.config.schema import AlgorithmConfig
from actorlearner.feeds.replay import Transitions
from actorlearner.policy.policy import Policy
from actorlearner.spaces.observations import MASK


def spread_epsilons(slots: np.ndarray, total: int) -> np.ndarray:
    """Ape-X's epsilon for each of `total` envs, from 0.4 down to 0.4 ** 8 (Horgan et al. 2018)."""
    return 0.4 ** (1 + 7 * (slots % total) / max(total - 1, 1))


class DQN(Algorithm):
    defaults, replays = "dqn", True

    def __init__(self, policy: Policy, optimiser: Optimiser, config: AlgorithmConfig) -> None:
        super().__init__(policy, optimiser, config)
        # It shares the policy's normalisers, so that both networks see the same inputs.
        self.target = deepcopy(policy.network).requires_grad_(False).eval()
        self._no_state = torch.zeros(1, 0, device=policy.device)
        policy.epsilon.fill_(config.epsilon_start if config.exploration == "schedule" else config.epsilon_end)

    def update(self, batch: Iterable[Transitions], progress: float) -> Metrics:
        config, metrics = self.config, {}
        for transitions in batch:
            metrics = self._learn(transitions)
            if self.optimiser.updates % config.target_period == 0:
                self.target.load_state_dict(self.policy.network.state_dict())
        if config.exploration == "schedule":
            epsilon = annealed(config.epsilon_start, config.epsilon_end, min(1, progress / config.epsilon_fraction))
            self.policy.epsilon.fill_(epsilon)
            metrics["schedule/epsilon"] = epsilon
        return metrics

    def _learn(self, batch: Transitions) -> Metrics:
        targets = self.targets(batch)
        values = self.action_values(batch.obs).gather(2, batch.actions.T[..., None]).sum((0, 2))
        loss = (functional.huber_loss(values, targets, reduction="none") * batch.weights).mean()
        norm, values = self.optimiser.step(loss), values.detach()
        batch.errors.append((values - targets).abs())
        return {"loss/total": loss.detach(), "learner/mean_q": values.mean(), "learner/gradient_norm": norm}

    @torch.no_grad()
    def targets(self, batch: Transitions) -> Tensor:
        judged = self.action_values(batch.next_obs, self.target)
        chooser = self.action_values(batch.next_obs) if self.config.double_q else judged
        legal = self.policy.head.choices(
            judged.new_ones(self.policy.spaces.actions.logits, judged.shape[1]), batch.next_obs.get(MASK), 0
        )
        best = returns.greedy_values(chooser.masked_fill(legal.mT == 0, -torch.inf), judged).sum(0)
        ends = {"terminated": batch.last & batch.terminated, "truncated": batch.last}
        steps = {"rewards": batch.rewards, "bootstrap_values": best.expand_as(batch.rewards)}
        return returns.n_step_targets(**steps, **ends, gamma=self.config.gamma, n=len(batch.rewards))[0]

    def action_values(self, obs: Mapping[str, Tensor], network: torch.nn.Module | None = None) -> Tensor:
        """[choices, N, largest size]: what each value of each choice adds to the action's worth."""
        outputs, values, _ = self.policy(obs, self._no_state, network=network)
        head = self.policy.head
        worth = head.choices(outputs, fill=0)
        if self.policy.blueprint.config.duelling:
            sizes = worth.shape[1] if head.cells is None else head.real.sum(1, keepdim=True)
            worth = worth + (values / len(worth) - worth.sum(1, keepdim=True) / sizes)
        return worth.mT

    def state_dict(self) -> dict[str, Any]:
        return {"target": self.target.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.target.load_state_dict(state["target"])
