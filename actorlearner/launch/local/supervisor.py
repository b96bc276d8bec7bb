"""Starts a rank's own actors, and replaces those that die or get stuck."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from actorlearner.config.schema import Config
from actorlearner.envs.backends import CLOSE_SECONDS, check_hint
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local.children import Child
from actorlearner.transport.members import START_SECONDS, Members

log = logging.getLogger(__name__)
_SETTLED_SECONDS = 10.0  # an actor that raises sooner than this has failed quickly, whatever it delivered


@dataclass
class Life:
    child: Child
    started: float
    failures: int  # quick ones in a row, before this start
    complain_at: float


class Supervisor:
    def __init__(
        self, start: Callable[[int], Child], config: Config, members: Members, on_change: Callable[[list[int]], None]
    ) -> None:
        """`start` starts the actor of an id. `on_change` is told the process ids of those on this machine."""
        self.restarts = 0
        self.failure: BaseException | None = None
        self._start, self._config, self._members, self._on_change = start, config, members, on_change
        self._closing = threading.Event()
        self._lives = [self._begin(number, 0) for number in range(config.actor.actors)]
        self._announce()
        self._thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)
        self._thread.start()

    def stand_down(self) -> None:
        """From now on an actor that ends is not replaced."""
        self._closing.set()
        self._thread.join()

    def close(self) -> None:
        """Actors that have been told to stop get a moment to do so, and then the time to close their envs."""
        self.stand_down()
        left = _still_running([life.child for life in self._lives if not life.child.waits_for_room()], 0.5)
        for child in left:
            child.terminate()
        if _still_running(left, CLOSE_SECONDS + 1):
            log.warning(f"an actor did not end within {CLOSE_SECONDS + 1:g} s, and was killed")
        for life in self._lives:
            life.child.reap()

    def _begin(self, number: int, failures: int) -> Life:
        return Life(self._start(number), time.monotonic(), failures, time.monotonic() + START_SECONDS / 2)

    def _watch(self) -> None:
        try:
            while True:
                before = time.monotonic()
                self._closing.wait(0.1)
                if time.monotonic() - before > 1:  # the whole job was paused: let the actors be heard first
                    self._closing.wait(1.5)
                for number, life in enumerate(self._lives):
                    if self._closing.is_set():
                        return
                    if ending := life.child.ending() or self._stuck(number, life):
                        self._replace(number, life, *ending)
        except BaseException as error:
            self.failure = error

    def _stuck(self, number: int, life: Life) -> tuple[str, str] | None:
        now, member, timeout = time.monotonic(), self._members.by_id.get(number), self._config.actor.actor_timeout
        if life.child.waits_for_room():
            life.started = now
            if now > life.complain_at:
                life.complain_at = now + 300
                log.warning(f"actor {number} is waiting for room in the cluster")
        working = member is not None and member.ready and member.joined > life.started
        if now - max(life.started, member.heard if member else 0) > (
            timeout if working else max(timeout, START_SECONDS)
        ):
            return "", "was stuck, with no env step within --actor-timeout, and was killed"
        return None

    def _replace(self, number: int, life: Life, report: str, how: str) -> None:
        life.child.reap()
        delivered = self._members.delivered.get(number, 0) > life.started
        quick = not delivered or (bool(report) and time.monotonic() - life.started < _SETTLED_SECONDS)
        failures, pid = life.failures + 1 if quick else 0, f" (pid {life.child.pid})" if life.child.pid else ""
        what = f"actor {number}{report[1:]}" if report else f"actor {number}{pid} {how}."
        if report.startswith("U"):
            raise UsageError(what)
        if failures > self._config.actor.max_restarts:
            hint = check_hint(self._config.env) if report else ""
            raise RunFailed(f"{what}\nIt has failed {failures} times in a row (--max-restarts).{hint}")
        again = f"actor {number} failed again: {what.splitlines()[-1]}"
        log.warning(f"{what}\nRestarting actor {number}." if failures < 2 else again)
        self._lives[number] = self._begin(number, failures)
        self.restarts += 1
        self._announce()

    def _announce(self) -> None:
        self._on_change([life.child.pid for life in self._lives if life.child.pid])


def _still_running(children: list[Child], seconds: float) -> list[Child]:
    deadline = time.monotonic() + seconds
    return [child for child in children if not child.ending(max(0, deadline - time.monotonic()))]
