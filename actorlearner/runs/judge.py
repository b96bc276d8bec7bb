"""Decides which of a run's policies is the best, and which one the run stands behind."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from actorlearner.runs.conditions import Conditions, Source
from actorlearner.runs.estimate import Estimate

# The standard errors by which the best must lead. It is flattered by being chosen, and most so among many scores.
_ERRORS = {"training": 5.0, "league": 5.0, "evaluation": 3.0}


class Entry(NamedTuple):
    """Holds the score of the policy of one step."""

    step: int
    score: Estimate
    conditions: Conditions
    longest: int = 0  # of the episodes

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"score": list(self.score), "conditions": asdict(self.conditions)}

    @classmethod
    def rebuild(cls, saved: Mapping[str, Any]) -> "Entry":
        return cls(saved["step"], Estimate(*saved["score"]), Conditions(**saved["conditions"]), saved["longest"])


class Judge:
    """Takes the scores of one `source`: the training return, a league, or evaluations.

    The run stands behind its last policy, unless the best is clearly better.
    """

    def __init__(self, source: Source, best: Entry | None = None, saved: Mapping[str, Any] | None = None) -> None:
        """Goes on with an earlier `best`, and with the rest of what `describe` has `saved`."""
        saved = saved or {}
        self.source = source
        self.best = best
        self.best_state: Mapping[str, Any] | None = None  # for the saver, which may not have written it yet
        self.latest = Entry.rebuild(saved["latest"]) if saved.get("latest") else None
        self.task_moves = (
            False  # whether a curriculum changes the training envs, and so the meaning of a league's scores
        )
        self.ruling: bool | None = None  # whether a play-off has found the best to be better than the last
        self._lowest: float = saved.get("lowest", math.inf)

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
        return entry.score.mean >= self.best.score.mean

    def offer(self, entry: Entry, state: Callable[[], Mapping[str, Any]]) -> None:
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
    def sees_a_fall(self) -> bool:
        """Says whether the scores show the best to be clearly better than the newest policy."""
        best, latest = self.best, self.latest
        if not (best and latest and best.step < latest.step and best.conditions.is_like(latest.conditions)):
            return False
        if self.task_moves and self.source == "league":
            return False
        return best.score.beats(latest.score, _ERRORS[best.conditions.source], self.margin)

    @property
    def earlier(self) -> Entry | None:
        """Returns the best if the run stands behind that, and None if it stands behind its last policy."""
        return self.best if (self.sees_a_fall if self.ruling is None else self.ruling) else None

    def describe(self) -> dict[str, Any]:
        """Returns what a checkpoint holds of it. `best` and `chosen` are what `checkpoints.chosen` reads."""
        best, earlier = self.best, self.earlier
        return {
            "judge": self.source,
            "best": best and [best.score.mean, best.step],
            "chosen": earlier and earlier.step,
            "scores": {
                "best": best and best.describe(),
                "latest": self.latest and self.latest.describe(),
                "lowest": self._lowest,
            },
        }


def has_nan(state: Mapping[str, Any]) -> bool:
    weights = (value for policy in state["policies"].values() for value in policy["weights"].values())
    return any(hasattr(value, "isnan") and value.isnan().any() for value in weights)
