"""Brings the progress, the league and the judge's scores of a format 2 checkpoint to format 3."""

import math
from dataclasses import asdict
from typing import Any

from actorlearner.runs.conditions import Conditions


def complete_progress(state: dict[str, Any]) -> None:
    """Adds what the run did not count or decide yet. A trend of None begins at the checkpoint's step."""
    run = state["run"]
    episodes = run["episodes"]
    for policy in state["policies"].values():
        policy.setdefault("samples", False)
    run.setdefault("env_calls", [])
    run.setdefault("callbacks", [])
    episodes.setdefault("starts_afresh", not episodes.get("recent"))
    for owner in filter(None, (episodes, state.get("league"))):
        if trend := owner.setdefault("trend", None):
            trend.setdefault("before_fade", "")
            trend.setdefault("after_fade", "")
    for past_self in state.get("league", {}).get("past", {}).values():
        past_self.append(0)  # its version is not known


def name_scores(state: dict[str, Any]) -> None:
    """Gives the best score its error and its conditions, where only its mean and its step were saved."""
    if not (kept := state.get("kept")):
        return
    scores = kept.get("scores", {"best": None, "latest": None, "lowest": math.inf})
    if kept["best"] and not scores["best"]:
        mean, step = kept["best"]
        # Too little of an evaluation's conditions was saved to compare it with another.
        evaluated = kept.get("judge") not in (None, "league")
        conditions = Conditions("evaluation") if evaluated else Conditions.of_training(state["options"])
        scores["best"] = {"step": step, "score": [mean, 0.0], "conditions": asdict(conditions), "longest": 0}
    state["kept"] = {**scores, "chosen": kept.get("chosen"), "epochs": kept["epochs"]}
