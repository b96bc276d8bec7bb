"""Holds the parts of a run that its hooks look at."""

from dataclasses import dataclass
from functools import cached_property

from actorlearner.config.schema import Config, plain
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

    @cached_property
    def conditions(self) -> Conditions:
        """Returns those of the scores that training itself gives."""
        return Conditions.of_training(plain(self.config.options()))
