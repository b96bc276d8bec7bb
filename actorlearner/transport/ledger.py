"""Accounts for every rollout that reaches a learner."""

import threading
import time
from collections import Counter, defaultdict


class Ledger:
    """Holds counts that the queuer writes and the learner reads. Whoever changes more than one holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.received = 0
        self.bytes = 0
        self.bad_messages = 0
        self.dropped: Counter[str] = Counter()  # by reason
        self.learner_waited = 0.0  # in seconds
        self.queue_full = 0.0  # in seconds
        self._steps: Counter[int] = Counter()  # by actor
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._last = (time.monotonic(), 0, 0.0, 0.0)

    def receive(self, actor_id: int, steps: int) -> None:
        with self.lock:
            self.received += 1
            self._steps[actor_id] += steps

    def reject(self, reason: str) -> None:
        with self.lock:
            self.received += 1
            self.dropped[reason] += 1

    def drop(self, reason: str) -> bool:
        """Counts a dropped rollout, and returns whether it is the first for this reason."""
        with self.lock:
            self.dropped[reason] += 1
            return self.dropped[reason] == 1

    def spend(self, **seconds: float) -> None:
        with self.lock:
            for activity, each in seconds.items():
                self._spent[activity] += each

    def spent(self) -> dict[str, float]:
        """Returns the seconds spent on each activity since the last call."""
        with self.lock:
            spent = self._spent
            self._spent = defaultdict(float)
            return {"held": 0.0, **spent}

    def metrics(self) -> dict[str, float]:
        """Returns the totals, and the rates since the last call."""
        with self.lock:
            totals = (time.monotonic(), self.bytes, self.learner_waited, self.queue_full)
            seconds, size, waited, full = (now - before for now, before in zip(totals, self._last, strict=True))
            seconds = max(seconds, 1e-9)
            self._last = totals
            steps = self._steps
            self._steps = Counter()
            return {
                "queuer/received": self.received,
                "queuer/dropped": self.dropped.total(),
                **{f"queuer/dropped_{reason}": count for reason, count in self.dropped.items()},
                "queuer/bad_messages": self.bad_messages,
                "queuer/bytes_per_second": size / seconds,
                "queuer/learner_wait_share": min(1.0, waited / seconds),
                "queuer/full_share": min(1.0, full / seconds),
                **{f"actor_steps_per_second/{actor}": count / seconds for actor, count in sorted(steps.items())},
            }
