"""Brings the state of each policy's feed from format 2 to format 3."""

from typing import Any

import torch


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
