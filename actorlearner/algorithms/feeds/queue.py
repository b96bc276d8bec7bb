"""Feeds on-policy algorithms, which need no store but the queuer's and take each batch whole."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from actorlearner.algorithms.feeds.base import Feed, FeedState
from actorlearner.algorithms.feeds.device import DeviceMover
from actorlearner.algorithms.feeds.novelty import Novelty
from actorlearner.algorithms.feeds.rewards import RewardScaler
from actorlearner.algorithms.group import Group
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, RolloutSpec
from actorlearner.data.spaces.conversion import as_array


class QueueFeed(Feed[Rollout]):
    """Hands each batch of rollouts to the algorithm once, as tensors."""

    options = ("novelty",)

    def __init__(
        self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int, group: Group
    ) -> None:
        super().__init__(config, spec, mover, rewards, seed, group)
        self._novelty = Novelty(config.algorithm.novelty, spec.leaves) if config.algorithm.novelty else None

    @staticmethod
    def default_options(options: Mapping[str, object]) -> dict[str, object]:
        return {} if options["normalise_rewards"] else {"novelty": 0.0}  # whoever wants the rewards as they are

    def batch(self, rollout: Rollout, progress: float) -> Rollout:
        self.rewards.observe(rollout)
        reward = self.rewards.scaled(rollout.reward, rollout.costs)
        if self._novelty:
            reward = self._novelty.added(rollout, reward, progress)
        has_core_on_gpu = self.mover.device.type != "cpu" and rollout.state.shape[1]
        host_resets = torch.from_numpy(as_array(rollout.resets)) if has_core_on_gpu else None
        with self.mover.moving() as move:
            return replace(rollout, reward=reward, host_resets=host_resets).map(move)

    def state_dict(self) -> FeedState:
        return {"novelty_spent": self._novelty.spent if self._novelty else 0.0}

    def load_state_dict(self, state: FeedState) -> None:
        if self._novelty:
            self._novelty.spent = state["novelty_spent"]
