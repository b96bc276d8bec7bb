"""Starts a rank's own actors, and replaces those that die or get stuck."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from signal import SIGTERM

from actorlearner import processes
from actorlearner.config.schema import Config
from actorlearner.envs.backends import check_hint
from actorlearner.envs.stalls import CLOSE_SECONDS
from actorlearner.errors import RunFailed, UsageError
from actorlearner.processes import Child, ExitStatus
from actorlearner.processes.liveness import Silence
from actorlearner.transport.members import START_SECONDS, Members

log = logging.getLogger(__name__)
_SETTLED_SECONDS = 10.0  # an actor that raises sooner than this has failed quickly, whatever it delivered


@dataclass
class SupervisedActor:
    child: Child
    started: float
    failures: int  # quick ones in a row, before this start
    complain_at: float
    silence: Silence = field(default_factory=Silence)


class Supervisor:
    def __init__(
        self,
        start: Callable[[int], Child],
        config: Config,
        members: Members,
        on_change: Callable[[list[int]], None],
        signal: Callable[[], int],
    ) -> None:
        """Starts each actor by calling `start` with its id. `on_change` is told the local ones' process ids."""
        self.restarts = 0
        self.failure: BaseException | None = None
        self._start = start
        self._config = config
        self._members = members
        self._on_change = on_change
        self._signal = signal
        self._closing = threading.Event()
        self._actors = [self._launch(number, 0) for number in range(config.actor.actors)]
        self._announce()
        self._thread = threading.Thread(target=self._watch, name="supervisor", daemon=True)
        self._thread.start()

    def stand_down(self) -> None:
        """Stops replacing the actors that end."""
        self._closing.set()
        self._thread.join()

    def close(self) -> None:
        """Gives actors that have been told to stop a moment to do so, and then the time to close their envs."""
        self.stand_down()
        processes.end([actor.child for actor in self._actors if actor.child.is_pending()])
        children = [actor.child for actor in self._actors]
        deadline = time.monotonic() + 0.5
        for child in children:
            if not child.wait(max(0, deadline - time.monotonic())):
                child.terminate()
        if not processes.end(children, CLOSE_SECONDS + 1):
            log.warning(f"an actor did not end within {CLOSE_SECONDS + 1:g} s, and was killed")

    def _launch(self, number: int, failures: int) -> SupervisedActor:
        return SupervisedActor(self._start(number), time.monotonic(), failures, time.monotonic() + START_SECONDS / 2)

    def _watch(self) -> None:
        try:
            while not self._closing.wait(0.1):
                for number, actor in enumerate(self._actors):
                    if self._closing.is_set():
                        return
                    if status := actor.child.wait() or self._stuck(number, actor):
                        self._replace(number, actor, status)
        except BaseException as error:
            self.failure = error

    def _stuck(self, number: int, actor: SupervisedActor) -> ExitStatus | None:
        now = time.monotonic()
        member = self._members.by_id.get(number)
        if actor.child.is_pending():
            actor.started = now
            actor.silence.beat()
            if now > actor.complain_at:
                actor.complain_at = now + 300
                log.warning(f"actor {number} is waiting for room in the cluster")
        working = member is not None and member.ready and member.joined > actor.started
        timeout = max(self._config.actor.actor_timeout, 0 if working else START_SECONDS)
        if actor.silence.seconds(member and member.heard) > timeout:
            return ExitStatus("was stuck, with no env step within --actor-timeout, and was killed.")
        return None

    def _replace(self, number: int, actor: SupervisedActor, status: ExitStatus) -> None:
        processes.end([actor.child])
        # A scheduler signals every process, and may not have come to the learner yet.
        if status.exitcode == 128 + SIGTERM:
            self._closing.wait(0.3)
        if self._signal():
            return self._closing.set()
        delivered = self._members.delivered.get(number, 0) > actor.started
        quick = not delivered or (status.error and time.monotonic() - actor.started < _SETTLED_SECONDS)
        failures = actor.failures + 1 if quick else 0
        pid = f" (pid {actor.child.pid})" if actor.child.pid and not status.error else ""
        what = status.describe(f"actor {number}{pid}")
        if isinstance(status.error, UsageError):
            raise UsageError(what)
        if failures > self._config.actor.max_restarts:
            hint = check_hint(self._config.env) if status.error else ""
            raise RunFailed(f"{what}\nIt has failed {failures} times in a row (--max-restarts).{hint}")
        again = f"actor {number} failed again: {what.splitlines()[-1 if status.error else 0].removesuffix(', in:')}"
        log.warning(f"{what}\nRestarting actor {number}." if failures < 2 else again)
        self._actors[number] = self._launch(number, failures)
        self.restarts += 1
        self._announce()

    def _announce(self) -> None:
        self._on_change([actor.child.pid for actor in self._actors if actor.child.pid])
