"""Makes a run's reports, from what each rank has seen since the last."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import chain

from actorlearner.algorithms.base import Metrics
from actorlearner.learner.hooks import Hook
from actorlearner.learner.sources import Source
from actorlearner.learner.trainer import Update
from actorlearner.runs import bottleneck
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.records import Row
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)
# By default the time between reports is a fraction of the time so far, so that a short run has a curve too.
_FRACTION = 1 / 8
_SHORTEST_SECONDS = 0.05
_LONGEST_SECONDS = 2.0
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


class Reporter(Hook):
    """Gathers the ranks' figures into a row of metrics.jsonl. Only rank 0 has a `writer`."""

    def __init__(self, run: LiveRun, source: Source, writer: RunWriter | None) -> None:
        self.env_steps = run.progress.env_steps  # at the last report
        self.row: Row = {}  # the last that was written
        self.pending: Row = {}  # figures for the next row
        self.holds_rows = False  # until `release_row`, so that callbacks can add to them
        self.progress = run.progress
        self.group = run.trainers.group
        self._trainers = run.trainers
        self._source = source
        self._writer = writer
        self._league = run.league
        self._period = Period()
        self._last: float | None = None

    def is_due(self) -> bool:
        config = self.progress.config
        seconds = self._seconds()
        if config.report_steps:
            return False
        if seconds >= (config.report_seconds or _LONGEST_SECONDS):
            return True
        shortest = max(_SHORTEST_SECONDS, _FRACTION * self.progress.clock.seconds)
        early = config.report_seconds is None and seconds >= shortest
        return bool(self.pending or early) and self._has_stepped()

    def record(self, update: Update) -> None:
        self._period.add(update, self.progress.version)

    def run(self, due: bool) -> None:
        if due or self.progress.has_passed(self.progress.config.report_steps, self.env_steps):
            self.report()

    def finish(self) -> None:
        if self.progress.stop_reason != "callback":  # which has just had one
            self.report()

    def catch_up(self) -> None:
        """Brings the ranks' counts up to date and finds out a divergence, as a checkpoint needs. All ranks call it."""
        if not self._has_stepped():
            return
        if not self.progress.config.report_steps:
            return self.report()
        for optimiser in self._trainers.optimisers:  # a report here would make the callbacks depend on the clock
            optimiser.check()
        self.progress.rollouts.by_rank = dict(enumerate(self.group.gather(self._counts())))

    def release_row(self) -> None:
        if self._writer:
            self._writer.write_row()

    def report(self) -> None:
        """Makes a report. All ranks call this together."""
        progress = self.progress
        seconds = self._seconds()
        mine = self._period.take(seconds, self._source.spent()) | self._trainers.figures() | self._source.metrics()
        ranks = self.group.gather((mine, self._counts()))
        progress.rollouts.by_rank = dict(enumerate(counts for _, counts in ranks))
        figures = {
            "env_steps": progress.env_steps,
            "seconds": progress.clock.seconds,
            "steps_per_second": (progress.env_steps - self.env_steps) / max(seconds, 1e-9),
            "updates": self._trainers.updates(progress.version),
            **progress.episodes.take(),
            **(self._league.figures() if self._league else {}),
            **merged([metrics for metrics, _ in ranks]),
            **self.pending,
            "actor_restarts": progress.rollouts.total()["restarts"],
        }
        if self._writer:
            self._writer.show(figures, seconds)
        if self._writer and self._has_stepped():  # or else there is no new row
            self.row = self._writer.begin_row(figures)
            self.pending = {}
        self._last = progress.clock.started and progress.clock.now
        self.env_steps = progress.env_steps
        if not self.holds_rows:
            self.release_row()

    def _counts(self) -> dict[str, int]:
        return self._source.counts(self.progress.version - self.progress.rollouts.first_version)

    def _has_stepped(self) -> bool:
        return self.progress.env_steps > self.env_steps

    def _seconds(self) -> float:
        clock = self.progress.clock
        return clock.now - (self._last or clock.started or clock.now)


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
