"""Decides what a resumed run keeps of its scores."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from actorlearner.config.schema import Config
from actorlearner.learner.episodes import Episodes, no_episodes
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.progress import ProgressState
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.conditions import Conditions, is_another_task
from actorlearner.runs.judge import Entry, Judge
from actorlearner.runs.live_run import LiveRun

log = logging.getLogger(__name__)


def progress_of(checkpoint: Checkpoint, config: Config) -> ProgressState:
    """Returns the saved progress, without the returns of another task."""
    if not is_another_task(checkpoint["options"], config):
        return checkpoint["run"]
    return {**checkpoint["run"], "episodes": no_episodes(checkpoint["run"]["episodes"]["count"])}


def judge_of(checkpoint: Checkpoint | None, run: LiveRun, folder: Path) -> tuple[Judge, list[int]]:
    """Returns the run's judge, and the steps whose checkpoints are kept for good.

    An earlier best stays if its score still holds or can be had again. Otherwise only its file does.
    """
    training = run.conditions
    source = "evaluation" if run.config.evaluation.eval_every else training.source
    if not checkpoint or not (kept := checkpoint.get("kept")):
        return Judge(source), []
    epochs = kept["epochs"]
    best = Entry.rebuild(kept["best"]) if kept["best"] else None
    if changed := is_another_task(checkpoint["options"], run.config):
        log.info("the task has changed, so its scores start afresh")
    if not best or not (path := checkpoints.listed(folder).get(best.step)):
        return Judge(source), epochs
    # An evaluation scores it again if need be, and a curriculum goes on from its stage.
    if source == "evaluation" or replace(best.conditions, stage=None).is_like(training):
        return Judge(source, best, None if changed else kept), epochs
    if source == "training" and not changed and (again := _in_training(path, training)):
        return Judge(source, again), epochs
    return Judge(source), [*epochs, best.step]


def _in_training(path: Path, conditions: Conditions) -> Entry | None:
    """Returns the training return that a checkpoint had, if it had one on this task."""
    with suppress(checkpoints.Damaged):
        state = checkpoints.read(path)
        episodes = Episodes(state["options"]["episode_window"], state["run"]["episodes"])
        if Conditions.of_training(state["options"]).is_like(conditions) and len(episodes.returns):
            return Entry(state["run"]["env_steps"], Estimate.of(episodes.returns), conditions, episodes.longest)
    return None
