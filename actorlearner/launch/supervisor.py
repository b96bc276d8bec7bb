"""Starts a rank's local actors, and replaces those that die or get stuck."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from actorlearner import processes
from actorlearner.actor import Actor
from actorlearner.config.schema import Config
from actorlearner.envs.backends import CLOSE_SECONDS, check_hint
from actorlearner.errors import EnvFault, RunFailed, UsageError
from actorlearner.launch.janitor import Janitor, signal_family
from actorlearner.runs.console import print_messages
from actorlearner.transport.members import START_SECONDS, Members

log = logging.getLogger(__name__)
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_SETTLED_SECONDS = 10.0  # an actor that raises sooner than this has failed quickly, whatever it delivered


@dataclass
class Child:
    process: BaseProcess
    errors: Connection
    started: float
    failures: int  # quick ones in a row, before this start
    stuck: bool = False


class Supervisor:
    def __init__(
        self, actor: Actor, config: Config, members: Members, janitor: Janitor, on_change: Callable[[list[int]], None]
    ) -> None:
        self.restarts = 0
        self.failure: BaseException | None = None
        self._actor, self._config, self._members = actor, config, members
        self._janitor, self._on_change = janitor, on_change
        self._closing = threading.Event()
        self._children = {number: self._start(number, 0) for number in range(config.actor.actors)}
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
        for number, seconds in ((None, 0.5), (signal.SIGTERM, CLOSE_SECONDS + 1), (_KILL, 5.0)):
            deadline = time.monotonic() + seconds
            for child in self._children.values():
                if number and child.process.is_alive() and child.process.pid:
                    os.kill(child.process.pid, number)
            for child in self._children.values():
                child.process.join(max(0, deadline - time.monotonic()))
        for child in self._children.values():
            self._bury(child)

    def _start(self, number: int, failures: int) -> Child:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            process = processes.start(_main, replace(self._actor, id=number), name=f"actor-{number}", handles=(theirs,))
        self._janitor.tell(f"+{process.pid}")
        return Child(process, ours, time.monotonic(), failures)

    def _watch(self) -> None:
        try:
            while not self._closing.is_set():
                before = time.monotonic()
                wait(
                    [each for child in self._children.values() for each in (child.process.sentinel, child.errors)], 0.1
                )
                if time.monotonic() - before > 1:  # the whole job was paused: let the actors be heard first
                    self._closing.wait(1.5)
                for number, child in list(self._children.items()):
                    if self._closing.is_set():
                        return
                    if child.errors.poll() or not child.process.is_alive():
                        self._replace(number, child)
                    else:
                        self._kill_if_stuck(number, child)
        except BaseException as error:
            self.failure = error

    def _kill_if_stuck(self, number: int, child: Child) -> None:
        member, timeout = self._members.by_id.get(number), self._config.actor.actor_timeout
        heard = max(child.started, member.heard if member else 0)
        working = member is not None and member.ready and member.joined > child.started
        if time.monotonic() - heard > (timeout if working else max(timeout, START_SECONDS)) and child.process.pid:
            child.stuck = True
            signal_family(child.process.pid, _KILL)

    def _replace(self, number: int, child: Child) -> None:
        report = ""
        with suppress(EOFError, OSError):
            report = child.errors.recv_bytes().decode() if child.errors.poll() else ""
        child.process.join(2)
        self._bury(child)
        delivered = self._members.delivered.get(number, 0) > child.started
        quick = not delivered or (bool(report) and time.monotonic() - child.started < _SETTLED_SECONDS)
        failures, what = child.failures + 1 if quick else 0, self._describe(number, child, report)
        if report.startswith("U"):
            raise UsageError(what)
        if failures > self._config.actor.max_restarts:
            hint = f"\n{check_hint(self._config.env)}" if report else ""
            raise RunFailed(f"{what}\nIt has failed {failures} times in a row (--max-restarts).{hint}")
        log.warning(
            f"{what}\nRestarting actor {number}."
            if failures < 2
            else f"actor {number} failed again: {what.splitlines()[-1]}"
        )
        self._children[number] = self._start(number, failures)
        self.restarts += 1
        self._announce()

    def _describe(self, number: int, child: Child, report: str) -> str:
        if report:
            return f"actor {number}{report[1:]}"
        if child.stuck:
            return (
                f"actor {number} (pid {child.process.pid}) was stuck, with no env step within --actor-timeout, "
                "and was killed."
            )
        code = child.process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return f"actor {number} (pid {child.process.pid}) {how}."

    def _bury(self, child: Child) -> None:
        """Ends whatever is left of it, and of the processes that its envs started."""
        if child.process.pid and not child.errors.closed:
            with suppress(OSError, AttributeError):
                os.killpg(child.process.pid, _KILL)
            child.process.kill()
            child.process.join(5)
            child.errors.close()
            self._janitor.tell(f"-{child.process.pid}")

    def _announce(self) -> None:
        self._on_change([child.process.pid or 0 for child in self._children.values()])


def _main(errors: Connection, actor: Actor) -> None:
    """A local actor's process. A report starts with U if starting again cannot help."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, _leave)
    print_messages(quiet=True)
    try:
        actor.run()
        return
    except UsageError as error:
        report = f"U: {error}"
    except RunFailed as error:
        report = f"E{',' if isinstance(error, EnvFault) and str(error).startswith('env ') else ':'} {error}"
    except Exception:
        report = f"E raised:\n{traceback.format_exc().rstrip()}"
    errors.send_bytes(report.encode(errors="backslashreplace"))
    sys.exit(1)


def _leave(number: int, frame: object) -> None:
    signal.signal(number, lambda *_: None)
    # Envs that are closing already are not interrupted.
    if not any(thread.name == "closing envs" for thread in threading.enumerate()):
        sys.exit(128 + number)
