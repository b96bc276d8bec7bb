"""Adds up what one rank has seen since the last report, and merges the ranks' figures."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import chain

from actorlearner.algorithms.base import Metrics
from actorlearner.learner.trainer import Update
from actorlearner.runs import bottleneck

log = logging.getLogger(__name__)
_MOST_FAULTS = 10  # printed; the rest are counted
_UPDATES = 32  # that a reported loss is the mean of, at most

_SUMMED = (
    "loss/",
    "actors",
    "inference/actors",
    "actor/bad_numbers",
    "queuer/received",
    "queuer/dropped",
    "queuer/bad",
    "queuer/bytes",
)
_BY_RANK = ("queuer/", "steps_per_second", "actor_steps_per_second/")


class Period:
    def __init__(self) -> None:
        self._updates: dict[str, deque[Metrics]] = defaultdict(lambda: deque(maxlen=_UPDATES))  # by policy
        self._sums: Counter[str] = Counter()
        self._max_lag = 0
        self._faults = 0

    def add(self, update: Update, version: int) -> None:
        """Takes in an update of the policy that had learned from `version` batches."""
        rollout = update.batch
        rows = math.prod(rollout.valid.shape)
        self._updates[rollout.policy].append(update.metrics)
        lag = version - (rollout.version if rollout.mean_version is None else rollout.mean_version)
        self._sums.update({"batches": 1, "lag": lag, "steps": int(rollout.counted.sum()), "rows": rows})
        self._sums.update({"env": rollout.env_seconds, "inference": rollout.inference_seconds, "busy": update.seconds})
        self._sums.update({"reward": float((rollout.reward * rollout.counted).sum())})
        self._max_lag = max(self._max_lag, version - rollout.version)
        for fault in rollout.faults:
            self._faults += 1
            if self._faults <= _MOST_FAULTS:
                log.warning(
                    f"{fault} That step is left out." + " More are only counted." * (self._faults == _MOST_FAULTS)
                )

    def take(self, seconds: float, spent: Mapping[str, float]) -> dict[str, float]:
        """Returns the figures, and starts anew. `spent` is from the rank's source."""
        sums = self._sums
        values = defaultdict(list)
        for update in chain(*self._updates.values()):
            for name, value in update.items():
                values[name].append(float(value))
        figures = {"steps_per_second": sums["steps"] / max(seconds, 1e-9), "actor/bad_numbers": self._faults}
        for name, each in values.items():
            if finite := [value for value in each if math.isfinite(value)]:
                figures[name] = finite[-1] if name.startswith("schedule/") else sum(finite) / len(finite)
        if sums["steps"]:
            figures["reward/mean"] = sums["reward"] / sums["steps"]
        if sums["batches"]:
            figures |= {"policy_lag/mean": sums["lag"] / sums["batches"], "policy_lag/max": self._max_lag}
            figures |= {f"actor/{part}_microseconds": 1e6 * sums[part] / sums["rows"] for part in ("env", "inference")}
            busy = sums["busy"] + spent.get("device", 0.0)
            figures["learner/seconds_per_batch"] = busy / sums["batches"]
            figures |= bottleneck.fractions(spent, min(1.0, busy / max(seconds, 1e-9)))
        self._updates.clear()
        self._sums = Counter()
        self._max_lag = 0
        return figures


def merged(ranks: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Merges the ranks' figures. Each rank's losses are its terms of a mean over all ranks, so they add up."""
    figures: dict[str, float] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        values = [rank[name] for rank in ranks if name in rank]
        if len(ranks) > 1 and name.startswith(_BY_RANK):
            figures |= {f"rank{number}/{name}": rank[name] for number, rank in enumerate(ranks) if name in rank}
        if name == "steps_per_second" or (len(ranks) > 1 and name.startswith("actor_steps_per_second/")):
            continue
        if len(values) == 1 or name.endswith("/max"):
            figures[name] = max(values)
        else:
            figures[name] = sum(values) / (1 if name.startswith(_SUMMED) else len(values))
    return figures
