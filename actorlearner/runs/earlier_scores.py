"""Decides what a resumed run keeps of its scores."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from actorlearner.config.schema import Config, plain
from actorlearner.runs import checkpoints
from actorlearner.runs.conditions import Conditions, is_another_task
from actorlearner.runs.episodes import Episodes
from actorlearner.runs.estimate import Estimate
from actorlearner.runs.judge import Entry, Judge

log = logging.getLogger(__name__)


def progress_of(checkpoint: Mapping[str, Any] | None, config: Config) -> Mapping[str, Any] | None:
    """Returns the saved progress, without the returns of another task."""
    if not checkpoint or not is_another_task(checkpoint["options"], config):
        return checkpoint and checkpoint["run"]
    return {**checkpoint["run"], "episodes": {"count": checkpoint["run"]["episodes"]["count"], "recent": {}}}


def judge_of(checkpoint: Mapping[str, Any] | None, config: Config, folder: Path) -> tuple[Judge, list[int]]:
    """Returns the run's judge, and the steps whose checkpoints are kept for good.

    An earlier best stays if its score still holds or can be had again. Otherwise only its file does.
    """
    training = Conditions.of_training(plain(config.options()))
    source = "evaluation" if config.evaluation.eval_every else training.source
    if not checkpoint:
        return Judge(source), []
    kept = checkpoint.get("kept", {})
    epochs, best = list(kept.get("epochs", ())), _saved_best(checkpoint)
    if changed := is_another_task(checkpoint["options"], config):
        log.info("the task has changed, so its scores start afresh")
    if not best or not (path := checkpoints.listed(folder).get(best.step)):
        return Judge(source), epochs
    # An evaluation scores it again if need be, and a curriculum goes on from its stage.
    if source == "evaluation" or replace(best.conditions, stage=None).is_like(training):
        return Judge(source, best, None if changed else kept.get("scores")), epochs
    if source == "training" and not changed and (again := _in_training(path, training)):
        return Judge(source, again), epochs
    return Judge(source), [*epochs, best.step]


def _saved_best(checkpoint: Mapping[str, Any]) -> Entry | None:
    kept = checkpoint.get("kept", {})
    if not kept.get("best"):
        return None
    if "scores" in kept:
        return Entry.rebuild(kept["scores"]["best"])
    # Earlier releases saved only the mean, and too little of an evaluation's conditions to compare it with another.
    evaluated = kept.get("judge") not in (None, "league")
    conditions = Conditions("evaluation") if evaluated else Conditions.of_training(checkpoint["options"])
    return Entry(kept["best"][1], Estimate(kept["best"][0], 0.0), conditions)


def _in_training(path: Path, conditions: Conditions) -> Entry | None:
    """Returns the training return that a checkpoint had, if it had one on this task."""
    with suppress(checkpoints.Damaged):
        state = checkpoints.read(path)
        episodes = Episodes(state["options"]["episode_window"], state["run"]["episodes"])
        if Conditions.of_training(state["options"]).is_like(conditions) and len(episodes.returns):
            return Entry(state["run"]["env_steps"], Estimate.of(episodes.returns), conditions, episodes.longest)
    return None
