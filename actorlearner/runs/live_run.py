"""Holds the parts of a run that its hooks look at."""

from dataclasses import dataclass
from functools import cached_property

from actorlearner.config.plain_data import plain
from actorlearner.config.schema import Config
from actorlearner.learner.progress import Progress
from actorlearner.learner.trainer import Trainers
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.league import League


@dataclass(frozen=True)
class LiveRun:
    """Is one rank's view of a run that is under way."""

    config: Config
    progress: Progress
    trainers: Trainers
    league: League | None

    @property
    def returns_mislead(self) -> bool:
        """Says whether episodes are a fixed number of steps of unequal time, so that slow play earns more in one."""
        return bool(self.progress.episodes.have_one_length and self.trainers.first.horizon.durations_vary)

    @cached_property
    def conditions(self) -> Conditions:
        """Returns those of the scores that training itself gives."""
        return Conditions.of_training(plain(self.config.options()))
