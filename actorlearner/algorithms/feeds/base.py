"""Defines what a trainer asks of a feed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Generic, TypedDict, TypeVar

from torch import Tensor

from actorlearner.algorithms.feeds.device import DeviceMover
from actorlearner.algorithms.feeds.rewards import RewardScaler
from actorlearner.algorithms.group import Group
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, RolloutSpec

Batch = TypeVar("Batch")


class FeedState(TypedDict, total=False):
    """Holds what a checkpoint keeps of a feed. Which keys it has depends on the feed and its options."""

    novelty_spent: float
    rng: str  # the sampler's, as JSON
    hindsight: dict[str, int]  # counts of the real steps
    remainders: dict[str, list[float]]
    buffer: dict[str, Tensor]  # this and the rest only with --save-replay
    entered: int
    owed: float
    top_priority: float
    start: int  # only where a resume has brought it below --replay-start


class Feed(ABC, Generic[Batch]):
    """Takes each batch of rollouts, and gives what the algorithm is to learn from in return."""

    options: ClassVar[tuple[str, ...]] = ()  # that only this feed reads
    longest_horizon: ClassVar[int] = 1000  # in steps, of a discount that follows the steps' durations
    speed_advice: ClassVar[str | None] = None  # the setting to change when updates are the bottleneck

    def __init__(
        self, config: Config, spec: RolloutSpec, mover: DeviceMover, rewards: RewardScaler, seed: int, group: Group
    ) -> None:
        """Takes the `spec` of a whole batch."""
        self.mover = mover
        self.rewards = rewards

    @staticmethod
    @abstractmethod
    def default_options(options: Mapping[str, object]) -> dict[str, object]:
        """Returns the defaults that it changes because of these options."""

    @staticmethod
    def problems(config: Config) -> Iterable[str]:
        return ()

    @staticmethod
    def notices(config: Config) -> Iterable[str]:
        return ()

    @abstractmethod
    def batch(self, rollout: Rollout, progress: float) -> Batch:
        """Returns what the algorithm's `update` is given."""

    def preload(self, column: Rollout, folded: Rollout) -> None:
        """Takes a teacher's steps, both as one column and cut into columns of a rollout's length."""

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

    @abstractmethod
    def state_dict(self) -> FeedState: ...

    @abstractmethod
    def load_state_dict(self, state: FeedState) -> None: ...
