"""Feeds on-policy algorithms, and is the interface of every feed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from actorlearner.config.schema import Config
from actorlearner.feeds.device import DeviceMover
from actorlearner.feeds.novelty import Novelty
from actorlearner.feeds.rewards import RewardScaler
from actorlearner.group import Group
from actorlearner.rollout import Rollout, RolloutSpec


class QueueFeed:
    """Hands each batch of rollouts to the algorithm once, as tensors."""

    options: ClassVar[tuple[str, ...]] = ("novelty",)  # that only this feed reads
    speed_advice: ClassVar[str | None] = None  # the setting to change when updates are the bottleneck

    def __init__(
        self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int, group: Group
    ) -> None:
        """Takes the `spec` of a whole batch."""
        self.mover = mover
        self.rewards = rewards
        weight = config.algorithm.novelty if "novelty" in self.options else 0
        self._novelty = Novelty(weight, spec.leaves) if weight else None

    @staticmethod
    def default_options(options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that it changes because of these options."""
        return {} if options["normalise_rewards"] else {"novelty": 0.0}  # whoever wants the rewards as they are

    @staticmethod
    def problems(config: Config) -> Iterable[str]:
        return ()

    @staticmethod
    def notices(config: Config) -> Iterable[str]:
        return ()

    def batch(self, rollout: Rollout, progress: float) -> Any:
        """Returns what the algorithm's `update` is given."""
        self.rewards.observe(rollout)
        reward = self.rewards.scaled(rollout.reward)
        if self._novelty:
            reward = self._novelty.added(rollout, reward, progress)
        with self.mover.moving() as move:
            return replace(rollout, reward=reward).map(move)

    def after_update(self) -> None:
        """Is called on every rank once the algorithm has learned from a batch."""

    def as_learned_from(self, rollout: Rollout) -> Rollout:
        """Returns a rollout whose observations are like those that the algorithm is given, for the normalisers."""
        return rollout

    def updates(self, batches: int, gradient_steps: int) -> int:
        """Returns the one of these that a run reports as its updates."""
        return batches

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"novelty_spent": self._novelty.spent} if self._novelty else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._novelty:
            self._novelty.spent = state.get("novelty_spent", 0.0)
