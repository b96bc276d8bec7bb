"""Brings a checkpoint of format 2 to format 3.

Format 2 gained entries while it was current, so each function keeps what a checkpoint already has.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from actorlearner.data.moments import Moments
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.migrations.decisions import write_decisions


def from_format_2(state: dict[str, Any]) -> None:
    complete_algorithms(state)
    name_the_distribution(state)
    complete_feeds(state)
    complete_progress(state)
    name_scores(state)
    write_decisions(state)


def complete_algorithms(state: dict[str, Any]) -> None:
    """Fills in the parts of a trainer's state that older checkpoints lack, or keep elsewhere.

    It tells an algorithm by what it has saved, since it may be a user's subclass of any name.
    """
    for policy in state["policies"].values():
        if (algorithm := policy.get("algorithm")) is None:
            continue
        policy.setdefault("horizon", {"episodes": 0.0, "mean_length": 0.0})
        policy["horizon"].setdefault("durations", Moments(1).state())
        policy.setdefault("prices", {})
        policy.setdefault("guide", {"spent": 1.0})
        if isinstance(algorithm.get("target"), Mapping):  # DQN in format 1
            policy["parts"].setdefault("target", algorithm["target"])
        elif "log_temperature" in policy["parts"]:  # SAC
            algorithm.setdefault("awaits_termination", True)
        elif "advantage_variance" in algorithm or state["options"].get("advantage_memory") == 0:  # an actor-critic
            algorithm.setdefault("advantage_variance", [0.0, 0.0])
            steering = {name: algorithm.pop(name, 0.0) for name in ("log_entropy_factor", "entropy_progress")}
            algorithm.setdefault("entropy_steering", steering)


def name_the_distribution(state: dict[str, Any]) -> None:
    """Gives a run that began in format 1 the distribution of its policy. Other algorithms' options stay."""
    policy = next(iter(state["policies"].values()))
    state["options"].setdefault("distribution", policy["blueprint"]["options"]["distribution"])


def complete_feeds(state: dict[str, Any]) -> None:
    """Fills in what earlier feeds did not keep, and makes every entry of a replay buffer a tensor."""
    for policy in state["policies"].values():
        feed = policy.get("feed", {})
        if "rng" not in feed:  # it is not replay's
            feed.setdefault("novelty_spent", 0.0)
        if "hindsight" in feed:
            feed.setdefault("remainders", {"missed": [], "reached": []})
        if "buffer" in feed:
            feed["buffer"] = _as_tensors(feed["buffer"])


def _as_tensors(buffer: dict[str, Any]) -> dict[str, torch.Tensor]:
    if "episodes.open" in buffer:  # it was filled for hindsight
        steps = [(slot, serial) for slot, episode in buffer["episodes.open"] for serial in episode]
        buffer["episodes.open"] = torch.tensor(steps, dtype=torch.int64).reshape(-1, 2)
        buffer.setdefault("outcomes/goal_reward", buffer["reward"])  # all of a reward was taken for the goal's
    return {name: torch.as_tensor(entry) for name, entry in buffer.items()}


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
