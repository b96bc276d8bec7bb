"""Decides which of a run's policies is the best, and which one the run stands behind."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from actorlearner.config.schema import Config
from actorlearner.learner.episodes import Episodes, no_episodes
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.progress import ProgressState
from actorlearner.runs import checkpoints, limits
from actorlearner.runs.checkpoints import Checkpoint, Kept, SavedEntry, has_nan
from actorlearner.runs.conditions import Conditions, Source, is_another_task
from actorlearner.runs.live_run import LiveRun

log = logging.getLogger(__name__)
# The standard errors by which the best must lead. It is flattered by being chosen, and most so among many scores.
_ERRORS = {"training": 5.0, "league": 5.0, "evaluation": 3.0}


class Entry(NamedTuple):
    """Holds the score of the policy of one step."""

    step: int
    score: Estimate
    conditions: Conditions
    longest: int = 0  # of the episodes
    excess: float = 0.0  # over the run's limits

    def describe(self) -> SavedEntry:
        score, conditions = [*self.score], asdict(self.conditions)
        return SavedEntry(step=self.step, score=score, conditions=conditions, longest=self.longest, excess=self.excess)

    @classmethod
    def rebuild(cls, saved: SavedEntry) -> "Entry":
        score, conditions = Estimate(*saved["score"]), Conditions(**saved["conditions"])
        return cls(saved["step"], score, conditions, saved["longest"], saved.get("excess", 0.0))


def training_entry(run: LiveRun) -> Entry | None:
    """Returns the run's present training return, if an episode has ended."""
    progress = run.progress
    if not (score := progress.training_return()):
        return None
    conditions = replace(run.conditions, stage=progress.stage.number or None)
    bounds = run.config.guidance.limit
    excess = limits.excess(bounds, progress.episodes.mean_costs(bounds))
    return Entry(progress.env_steps, score, conditions, progress.episodes.longest, excess)


class Judge:
    """Takes the scores of one `source`: the training return, a league, or evaluations.

    The run stands behind its last policy, unless the best is clearly better. Keeping the limits counts first.
    """

    def __init__(self, source: Source, epochs: list[int], best: Entry | None = None, kept: Kept | None = None) -> None:
        """Goes on with an earlier `best`, and with the other scores that a checkpoint has `kept`."""
        self.source = source
        self.epochs = list(epochs)  # the steps whose checkpoints are kept for good
        self.best = best
        self.best_state: Checkpoint | None = None  # for the saver, which may not have written it yet
        self.latest = Entry.rebuild(kept["latest"]) if kept and kept["latest"] else None
        self.task_moves = False  # whether a curriculum changes the envs, and so the meaning of a league's scores
        self.returns_mislead = False  # as `LiveRun` says
        self.ruling: bool | None = None  # whether a play-off has found the best to be better than the last
        self._lowest = kept["lowest"] if kept else math.inf

    def note(self, entry: Entry) -> None:
        """Takes the score of the newest policy, which is not put forward as the best."""
        if self.latest and not entry.conditions.is_like(self.latest.conditions):
            self._lowest = math.inf
        self.latest = entry
        self._lowest = min(self._lowest, entry.score.mean)

    def is_record(self, entry: Entry) -> bool:
        """Says whether it would be the best. Of equal scores the later wins, and a sure one beats any that is not."""
        if self.best is None or self.must_score_again(entry.conditions):
            return True
        if (sure := entry.score.error < math.inf) != (self.best.score.error < math.inf):
            return sure
        return (-entry.excess, entry.score.mean) >= (-self.best.excess, self.best.score.mean)

    def offer(self, entry: Entry, state: Callable[[], Checkpoint]) -> None:
        """Takes a score, and keeps the `state` that it belongs to if it is the best."""
        self.note(entry)
        if self.is_record(entry) and not has_nan(kept := state()):
            self.best = entry
            self.best_state = kept

    def must_score_again(self, conditions: Conditions) -> bool:
        """Says whether the best has to be scored under these conditions, before it can be compared with their like."""
        return self.best is not None and not self.best.conditions.is_like(conditions)

    def score_again(self, entry: Entry) -> None:
        """Takes the best policy's score under new conditions."""
        self.best = entry

    @property
    def margin(self) -> float:
        """Returns the least lead that matters: a tenth of what the run has gained, and a fiftieth of the score."""
        peak = self.best.score.mean if self.best else 0.0
        return max((peak - self._lowest) / 10, abs(peak) / 50)

    @property
    def fall(self) -> float:
        """Returns how far the newest policy scores below the best, or 0 unless the best is clearly better."""
        best = self.best
        latest = self.latest
        if not (best and latest and best.step < latest.step and best.conditions.is_like(latest.conditions)):
            return 0.0
        if (self.task_moves and self.source == "league") or self.returns_mislead or best.excess > latest.excess:
            return 0.0
        is_clear = best.score.beats(latest.score, _ERRORS[best.conditions.source], self.margin)
        return best.score.mean - latest.score.mean if is_clear else 0.0

    def rule(self, best: Estimate, last: Estimate) -> None:
        """Takes the scores of the best and the last policy in a play-off, which outweigh all earlier ones."""
        if self.fall:  # they have only to bear it out
            self.ruling = best.beats(last, 0, min(best.noise(last), self.fall / 4))
        else:
            self.ruling = best.beats(last, 3, self.margin)

    def appoint(self, entry: Entry, state: Checkpoint | None, is_last: bool) -> None:
        """Takes the policy that a play-off under limits has chosen. It has no `state` if it has been saved."""
        self.best = entry
        self.best_state = state
        self.ruling = not is_last

    @property
    def earlier(self) -> Entry | None:
        """Returns the best if the run stands behind that, and None if it stands behind its last policy."""
        best, latest = self.best, self.latest
        keeps_limits_alone = best and latest and not best.excess and latest.excess > limits.TOLERANCE
        return best if ((self.fall or keeps_limits_alone) if self.ruling is None else self.ruling) else None

    def kept(self) -> Kept:
        """Returns what a checkpoint holds of it."""
        return Kept(
            best=self.best.describe() if self.best else None,
            latest=self.latest.describe() if self.latest else None,
            lowest=self._lowest,
            chosen=self.earlier.step if self.earlier else None,
            epochs=list(self.epochs),
        )


def progress_of(checkpoint: Checkpoint, config: Config) -> ProgressState:
    """Returns the saved progress, without the returns of another task."""
    if not is_another_task(checkpoint["options"], config):
        return checkpoint["run"]
    return {**checkpoint["run"], "episodes": no_episodes(checkpoint["run"]["episodes"]["count"])}


def judge_of(checkpoint: Checkpoint | None, run: LiveRun, folder: Path) -> Judge:
    """Returns the run's judge. An earlier best stays if its score holds or can be had again, or else just its file."""
    training = run.conditions
    source = "evaluation" if run.config.evaluation.eval_every else training.source
    if not checkpoint or not (kept := checkpoint.get("kept")):
        return Judge(source, [])
    epochs = kept["epochs"]
    best = Entry.rebuild(kept["best"]) if kept["best"] else None
    if changed := is_another_task(checkpoint["options"], run.config):
        log.info("the task has changed, so its scores start afresh")
    if not best or not (path := checkpoints.listed(folder).get(best.step)):
        return Judge(source, epochs)
    # An evaluation scores it again if need be, and a curriculum goes on from its stage.
    if source == "evaluation" or replace(best.conditions, stage=None).is_like(training):
        return Judge(source, epochs, best, None if changed else kept)
    if source == "training" and not changed and (again := _in_training(path, training)):
        return Judge(source, epochs, again)
    return Judge(source, [*epochs, best.step])


def _in_training(path: Path, conditions: Conditions) -> Entry | None:
    """Returns the training return that a checkpoint had, if it had one on this task."""
    with suppress(checkpoints.Damaged):
        state = checkpoints.read(path)
        episodes = Episodes(state["options"]["episode_window"], state["run"]["episodes"])
        if Conditions.of_training(state["options"]).is_like(conditions) and len(episodes.returns):
            return Entry(state["run"]["env_steps"], Estimate.of(episodes.returns), conditions, episodes.longest)
    return None
