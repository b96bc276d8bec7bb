"""Accounts for every rollout that reaches a learner."""

import threading
import time
from collections import Counter
from typing import Any


class Ledger:
    """The queuer writes and the learner reads. Whoever changes more than one figure holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.received, self.bytes, self.bad_messages = 0, 0, 0
        self.dropped: Counter[str] = Counter()  # by reason
        self.learner_waited = 0.0
        self._steps: Counter[int] = Counter()  # by actor
        self._spent: Counter[str] = Counter()
        self._last = (time.monotonic(), 0, 0.0)

    def receive(self, actor_id: int, steps: int) -> None:
        with self.lock:
            self.received += 1
            self._steps[actor_id] += steps

    def drop(self, reason: str) -> bool:
        """Whether it is the first for this reason."""
        with self.lock:
            self.dropped[reason] += 1
            return self.dropped[reason] == 1

    def spend(self, **seconds: float) -> None:
        with self.lock:
            self._spent.update(seconds)

    def spent(self) -> dict[str, float]:
        """The seconds since the last call."""
        with self.lock:
            spent, self._spent = self._spent, Counter()
            return {"held": 0.0, **spent}

    def metrics(self) -> dict[str, Any]:
        """Totals, and rates since the last call."""
        with self.lock:
            (then, size, waited), self._last = self._last, (time.monotonic(), self.bytes, self.learner_waited)
            seconds, steps, self._steps = max(self._last[0] - then, 1e-9), self._steps, Counter()
            return {
                "queuer/received": self.received,
                "queuer/dropped": self.dropped.total(),
                **{f"queuer/dropped_{reason}": count for reason, count in self.dropped.items()},
                "queuer/bad_messages": self.bad_messages,
                "queuer/bytes_per_second": (self.bytes - size) / seconds,
                "queuer/learner_wait_share": min(1.0, (self.learner_waited - waited) / seconds),
                **{f"actor_steps_per_second/{actor}": count / seconds for actor, count in sorted(steps.items())},
            }
