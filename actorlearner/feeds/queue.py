"""Feeds on-policy algorithms, and is the interface of every feed."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from actorlearner.config.schema import Config
from actorlearner.feeds.device import DeviceMover
from actorlearner.feeds.rewards import RewardScaler
from actorlearner.group import Group
from actorlearner.rollout import Rollout, RolloutSpec


class QueueFeed:
    """Hands each batch of rollouts to the algorithm once, as tensors."""

    options: ClassVar[tuple[str, ...]] = ()  # that only this feed reads
    speed_advice: ClassVar[str | None] = None  # the setting to change when updates are the bottleneck

    def __init__(
        self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int, group: Group
    ) -> None:
        """Takes the `spec` of a whole batch."""
        self.mover = mover
        self.rewards = rewards

    @staticmethod
    def default_options(options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that it changes because of these options."""
        return {}

    @staticmethod
    def problems(config: Config) -> Iterable[str]:
        return ()

    @staticmethod
    def notices(config: Config) -> Iterable[str]:
        return ()

    def batch(self, rollout: Rollout, progress: float) -> Any:
        """Returns what the algorithm's `update` is given."""
        self.rewards.observe(rollout)
        with self.mover.moving() as move:
            return replace(rollout, reward=self.rewards.scaled(rollout.reward)).map(move)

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
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Does nothing, since a queue holds nothing between batches."""
